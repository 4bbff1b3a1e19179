"""Seeded random calls of our backends and of automatic choice, each against REFERENCE."""

import argparse
import sys
import time
from collections import Counter

import accel
from accel.cli.options import add_jobs_argument, jobs_of, names
from accel.cli.terminal import notices
from accel.utils.processes import JobError, run_jobs
from tests.soak.layer import Layer, layers_for, soak


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="at least so many are checked")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=250, help="for each spec, which may compile")
    parser.add_argument("--large", type=float, default=0.05, help="the share of an engine's size")
    parser.add_argument("--backends", type=names, help="default: ours, and `auto`")
    parser.add_argument("--specs", default="", metavar="REGEX", help="only specs that have it")
    parser.add_argument("--again", metavar="SPEC:STEP", help="one call, with its traceback")
    add_jobs_argument(parser)
    args = parser.parse_args(arguments)
    first = Layer(args.seed, 0, range(args.steps), args.large, args.backends)
    if args.again:
        number, step = map(int, args.again.split(":"))
        print(soak(first._replace(number=number, steps=[step]), raises=True))
        return 0

    passed, failed, processes = Counter(), 0, jobs_of(args, accel.current_platform)
    layers, start = layers_for(first, args.specs), time.monotonic()
    while (missing := args.calls - passed.total()) > 0 and not failed:  # some calls are refused
        jobs = []
        while missing > 0:
            jobs.append(layer := next(layers))
            missing -= args.steps * len(layer.backends())
        ended = run_jobs(soak, jobs, processes) if processes > 1 else ((j, soak(j)) for j in jobs)
        for layer, result in ended:
            counts, faults = (Counter(), [result]) if isinstance(result, JobError) else result
            passed, failed = passed + counts, failed + len(faults)
            so_far = f"{time.monotonic() - start:.0f} s, {passed.total()} right"
            print(f"{so_far}, after spec {layer.number}: {layer.spec()}", flush=True)
            for fault in faults:
                print(f"FAILED {fault}", flush=True)
    print(f"{passed.total()} calls right, {failed} failed: {dict(passed)}")
    return int(bool(failed))


if __name__ == "__main__":
    with notices():
        sys.exit(main())
