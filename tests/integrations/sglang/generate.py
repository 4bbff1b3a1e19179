"""Runs an engine on the job in a file, and puts the replies in its place.

It is a process of its own, as an engine that fails kills the process that made it.
"""

import json
import sys
from pathlib import Path

import sglang

if __name__ == "__main__":
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    engine = sglang.Engine(**job["options"])
    replies = [
        reply["meta_info"]
        for prompts in job["rounds"]
        for reply in engine.generate(
            input_ids=prompts, sampling_params=job["sampling"], return_logprob=True
        )
    ]
    path.write_text(json.dumps(replies))
    engine.shutdown()
