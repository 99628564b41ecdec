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
from race import Race
from steps import SHARDWISE, Step, rounds

AT_ONCE = 8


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
    race = Race(args.rehearse)
    plan = rounds(len(gpus), race)
    try:
        for part in plan:
            part.steps = [step for step in part.steps if re.search(args.only, step.name)]
    except re.error as error:
        parser.error(f"--only: {error}")
    if not any(part.steps for part in plan):
        parser.error(f"no step's name matches {args.only!r}")

    outcomes: list[Outcome] = []
    figures: list[str] = []
    with open(args.log, "w") as log:
        for part in plan:
            workers = 1 if part.is_timed else min(AT_ONCE, os.cpu_count() or 1)
            # The stand-in is far slower than a GPU.
            end = start + part.end * (3 if args.rehearse else 1)
            with ThreadPoolExecutor(workers) as pool:
                done = list(pool.map(partial(attempt, end=end, log=log), part.steps))
            outcomes += done
            figures += [outcome.output for outcome in done if outcome.passed and part.is_timed]
        print(race.table(), file=log)

    failed = [outcome for outcome in outcomes if not outcome.passed]
    for outcome in failed:
        print(f"\n==== {outcome.name}", *outcome.output.splitlines()[-8:], sep="\n")
    print(*(f"\n{text}" for text in [*figures, race.table()]), sep="\n")
    where = "a rehearsal, which shows nothing of a GPU" if args.rehearse else gpus[0]
    steps, seconds = len(outcomes), time.monotonic() - start
    print(f"{len(failed)} of {steps} steps failed in {seconds:.0f} s ({where})")
    for outcome in failed:
        print(f"  {outcome.name}")
    print(f"The whole output is in {args.log}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
