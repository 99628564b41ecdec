"""Runs the steps of the check on this machine's GPUs, and carries on past a failure."""

import argparse
import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TextIO

from job import Failure, together
from steps import SHARDWISE, Step, checks, timings

# Seconds from the start by which the checks end, and then the timings, which run alone.
CHECKS_END, TIMINGS_END = 340, 465
AT_ONCE = 4


@dataclass
class Outcome:
    name: str
    passed: bool
    output: str


def attempt(step: Step, end: float, log: TextIO) -> Outcome:
    began = time.monotonic()
    try:
        outcome = Outcome(step.name, True, step.body(min(began + step.seconds, end)))
    except (Failure, OSError, ValueError, KeyError, TypeError) as failure:
        outcome = Outcome(step.name, False, f"{type(failure).__name__}: {failure}")
    verdict = "ok" if outcome.passed else "FAILED"
    line = f"{verdict:<7}{time.monotonic() - began:>4.0f} s  {step.name}\n"
    print(line, end="", flush=True)
    print(f"==== {line}{outcome.output}\n", end="", file=log, flush=True)
    return outcome


def find_gpus(deadline: float) -> list[str]:
    """Prints what the machine has, and gives the names of its GPUs."""
    try:
        print(together([SHARDWISE, "doctor"], [{}], deadline), flush=True)
        report = json.loads(together([SHARDWISE, "doctor", "--json"], [{}], deadline))
    except (Failure, OSError) as failure:
        sys.exit(f"error: {failure}")
    devices = report["cuda"]["devices"]
    if "problem" in devices:
        sys.exit(f"error: {devices['problem']}")
    return [device["name"] for device in devices]


def main() -> int:
    parser = argparse.ArgumentParser(prog="check run", description=__doc__)
    option = parser.add_argument
    option("--only", metavar="REGEX", default="", help="pick steps by their names")
    option("--log", metavar="FILE", default="gpu-check.log", help="for all the output")
    option("--rehearse", action="store_true", help="do only what the stand-in can")
    args = parser.parse_args()
    start = time.monotonic()
    gpus = find_gpus(start + 30)
    try:
        first, last = (
            [step for step in steps if re.search(args.only, step.name)]
            for steps in (checks(len(gpus), args.rehearse), timings(args.rehearse))
        )
    except re.error as error:
        parser.error(f"--only: {error}")
    if not first and not last:
        parser.error(f"no step's name matches {args.only!r}")

    with open(args.log, "w") as log:
        with ThreadPoolExecutor(min(AT_ONCE, os.cpu_count() or 1)) as pool:
            run = partial(attempt, end=start + CHECKS_END, log=log)
            checked = list(pool.map(run, first))
        timed = [attempt(step, start + TIMINGS_END, log) for step in last]

    failed = [outcome for outcome in checked + timed if not outcome.passed]
    for outcome in failed:
        print(f"\n==== {outcome.name}", *outcome.output.splitlines()[-8:], sep="\n")
    print(*(f"\n{outcome.output}" for outcome in timed if outcome.passed), sep="")
    where = "a rehearsal, which shows nothing of a GPU" if args.rehearse else gpus[0]
    steps, seconds = len(checked + timed), time.monotonic() - start
    print(f"{len(failed)} of {steps} steps failed in {seconds:.0f} s ({where})")
    for outcome in failed:
        print(f"  {outcome.name}")
    print(f"The whole output is in {args.log}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
