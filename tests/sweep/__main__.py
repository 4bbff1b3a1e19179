"""`python -m tests.sweep [PATTERN ...]` prints a verdict for each architecture that matches."""

import argparse
import sys
import warnings
from collections import Counter
from fnmatch import fnmatch

import diffusers
import transformers

from tests.sweep import diffusers_models, transformers_models
from tests.sweep.verdicts import Verdict, judge

# With the fewest that must run on accel, so that a sweep which builds nothing cannot pass.
LIBRARIES = {"transformers": (transformers_models, 330), "diffusers": (diffusers_models, 40)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="such as llama, 'gemma*' or 'diffusers/*'")
    patterns = [each.lower() for each in parser.parse_args().patterns]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    diffusers.logging.set_verbosity(diffusers.logging.CRITICAL)

    summaries, has_failed = [], False
    for library, (models, fewest) in LIBRARIES.items():
        counts = Counter()
        for name in models.names():
            spellings = name.lower(), f"{library}/{name}".lower()
            if not patterns or any(fnmatch(x, each) for x in spellings for each in patterns):
                verdict, detail = judge(models.check, name)
                counts[verdict] += 1
                print(f"{library}/{name}: {verdict}{detail and f' ({detail})'}", flush=True)
        if counts:
            summaries.append(f"{library}: " + ", ".join(f"{counts[v]} {v}" for v in Verdict))
        if not patterns and counts[Verdict.EQUAL] + counts[Verdict.PARTLY] < fewest:
            summaries.append(f"{library}: fewer than {fewest} ran on accel")
            has_failed = True
        has_failed |= counts[Verdict.FAULT] > 0
    print("\n".join(summaries) or "No architecture has such a name.")
    return int(has_failed or not summaries)


if __name__ == "__main__":
    sys.exit(main())
