"""The half of `check` that runs on the machine with the GPU. It carries on past a failure."""

import argparse
import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from job import Failure, Variables, nccl_ranks, together

HERE = Path(__file__).resolve().parent
BIN, CASES = HERE / "bin", HERE / "cases"
SHARDWISE = BIN / "shardwise"

# Seconds from the start by which the checks have ended, and then the timings, which need the GPU alone.
CHECKS_END, TIMINGS_END = 330, 465
AT_ONCE = 4
KERNEL_TESTS = [BIN / "cuda", "--skip", "stand_in"]
SANITIZER_TOOLS = [
    "memcheck --track-stream-ordered-races all",
    "racecheck",
    "synccheck",
    "initcheck",
]
# Those of tests/faults/nccl_processes.rs that need nothing of the stand-in, and their processes.
NCCL_TESTS = [
    ("a_process_for_each_gpu_runs_every_collective", 2),
    ("a_process_for_each_gpu_runs_every_collective", 4),
    ("every_fault_is_reported_when_the_calls_have_reached_nccl", 2),
    ("nothing_that_comes_of_a_mismatch_is_read_by_any_rank", 3),
    ("streams_that_wait_in_a_cycle_are_reported_across_processes", 4),
    ("a_killed_process_is_named_by_the_others", 3),
]


@dataclass
class Step:
    name: str
    # The most that it may take, so that one hang leaves time for the others.
    seconds: int
    # Takes the deadline, and gives what is worth keeping of the output.
    body: Callable[[float], str]


def tests(
    command: Sequence[object],
    each: Sequence[Variables],
    deadline: float,
    victim: int | None = None,
) -> str:
    output = together(command, each, deadline, victim)
    if not re.search(r"ok\. [1-9]\d* passed", output):
        raise Failure(f"{output}no test ran")
    return output


def kernels(deadline: float) -> str:
    """One fault spoils the GPU's context for later tests, so failed ones run again, each alone."""
    try:
        return tests(KERNEL_TESTS, [{}], deadline)
    except Failure as failure:
        faults = [str(failure)]
    for name in re.findall(r"^test (\S+) \.\.\. FAILED", faults[0], re.MULTILINE):
        try:
            tests([BIN / "cuda", "--exact", name], [{}], deadline)
        except Failure as failure:
            faults.append(f"{name} also fails alone:\n{failure}")
    raise Failure("\n".join(faults))


def nccl_test(name: str, ranks: int, gpus: int, deadline: float) -> str:
    victim = ranks - 1 if "killed" in name else None
    variables = {"SHARDWISE_TEST_IS_A_RANK": "1", "VICTIM": str(victim)}
    command = [
        BIN / "faults",
        "--include-ignored",
        "--exact",
        f"nccl_processes::{name}",
    ]
    return tests(
        command,
        [{**rank, **variables} for rank in nccl_ranks(ranks, gpus)],
        deadline,
        victim,
    )


def model(
    verb: str,
    case: dict[str, Any],
    options: str,
    each: Sequence[Variables],
    deadline: float,
) -> str:
    """Generates or trains, and compares the report with PyTorch's answers."""
    command = [SHARDWISE, verb, "--model", CASES / case["model"], *options.split()]
    command += ["--device", "cuda", "--dtype", "f32", "--json"]
    if verb == "generate":
        keys = ["tokens", "logprobs"]
        command += ["--tokens", ",".join(map(str, case["prompt_tokens"]))]
        command += ["--max-new-tokens", str(len(case["tokens"]))]
    else:
        keys = ["losses", "grad_norms"]
        command += ["--data", CASES / case["data"]]
        command += [
            f"--{key.replace('_', '-')}={case[key]}"
            for key in ("steps", "batch", "seq_len", "lr")
        ]
    output = together(command, each, deadline)
    report = json.loads(output)
    for key in keys:
        got, wanted = report[key], case[key]
        if not all(
            math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-3)
            for a, b in zip(got, wanted, strict=True)
        ):
            raise Failure(f"the {key} are {got}, not {wanted}")
    return output


def checks(gpus: int, rehearse: bool) -> Iterator[Step]:
    yield Step("kernels against the CPU", 120, kernels)
    yield operator_programs(rehearse)
    if not rehearse:
        yield Step(
            "kernels at full size",
            120,
            partial(tests, [*KERNEL_TESTS, "--ignored"], [{}]),
        )
        sanitizer = (
            shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        )
        for tool in map(str.split, SANITIZER_TOOLS):
            # Some tests are refused memory on purpose.
            options = [
                "--tool",
                *tool,
                "--error-exitcode",
                "1",
                "--report-api-errors",
                "no",
            ]
            command = [sanitizer, *options, *KERNEL_TESTS]
            yield Step(f"kernels under {tool[0]}", 120, partial(tests, command, [{}]))

    for name, ranks in NCCL_TESTS:
        yield Step(
            f"nccl, {ranks} processes: {name}",
            75,
            partial(nccl_test, name, ranks, gpus),
        )

    for verb, two, four in [
        ("generate", "tp=2", "tp=4"),
        ("train", "dp=2", "fsdp=2,tp=2"),
    ]:
        for case in map(json.loads, (CASES / f"{verb}.jsonl").read_text().splitlines()):
            ways: list[tuple[str, str, str, Sequence[Variables]]] = [
                ("tp=3", "threads", "sharing a GPU", [{}]),
                (two, "nccl", "as processes", nccl_ranks(2, gpus)),
                (four, "nccl", "as processes", nccl_ranks(4, gpus)),
            ]
            if gpus > 1:
                ways.append((two, "nccl", "as threads", [{}]))
            for mesh, backend, how, processes in ways:
                body = partial(
                    model, verb, case, f"--mesh {mesh} --backend {backend}", processes
                )
                yield Step(
                    f"{verb} {Path(case['model']).name}, {backend}, {mesh} {how}",
                    40,
                    body,
                )


def operator_programs(rehearse: bool) -> Step:
    # On one GPU: the programs start over a thousand jobs, and NCCL takes a second to start each.
    variables = {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[
            0
        ],
        "STANDIN_DEVICES": "1",
        "SHARDWISE_CASES": str(CASES / "operators.jsonl"),
        "SHARDWISE_TEST_DEVICE": "cuda",
        "SHARDWISE_TEST_SAMPLES": "1" if rehearse else "4",
    }
    return Step(
        "operator programs", 200, partial(tests, [BIN / "reference"], [variables])
    )


def timings(rehearse: bool) -> Iterator[Step]:
    for part in ("kernels", "generation"):
        command = [
            sys.executable,
            HERE / "timings.py",
            part,
            *["--rehearse"] * rehearse,
        ]
        yield Step(f"timings of {part}", 90, partial(together, command, [{}]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="check run", description=__doc__)
    parser.add_argument(
        "--only", metavar="REGEX", default="", help="run the steps whose names match"
    )
    parser.add_argument(
        "--log",
        metavar="FILE",
        default="gpu-check.log",
        help="for each step's whole output",
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="leave out what the stand-in cannot do"
    )
    args = parser.parse_args()
    start, failed = time.monotonic(), []

    doctor = [SHARDWISE, "doctor"]
    try:
        print(together(doctor, [{}], start + 30), flush=True)
        devices = json.loads(together([*doctor, "--json"], [{}], start + 30))["cuda"][
            "devices"
        ]
        if "problem" in devices:
            raise Failure(devices["problem"])
    except (Failure, OSError) as failure:
        sys.exit(f"error: {failure}")

    def attempt(step: Step, end: int) -> tuple[Step, str]:
        began, verdict = time.monotonic(), "ok"
        try:
            output = step.body(min(began + step.seconds, start + end))
        except Exception as failure:  # noqa: BLE001 (whatever it is, the other steps still run)
            output, verdict = f"{type(failure).__name__}: {failure}", "FAILED"
            failed.append((step.name, output))
        line = f"{verdict:<7}{time.monotonic() - began:>4.0f} s  {step.name}\n"
        print(line, end="", flush=True)
        with open(args.log, "a") as log:
            log.write(f"==== {line}{output}\n")
        return step, output

    def chosen(steps: Sequence[Step]) -> list[Step]:
        return [step for step in steps if re.search(args.only, step.name)]

    Path(args.log).write_text("")
    first = chosen(list(checks(len(devices), args.rehearse)))
    last = chosen(list(timings(args.rehearse)))
    if not first and not last:
        sys.exit(f"error: no step's name matches {args.only!r}")
    with ThreadPoolExecutor(min(AT_ONCE, os.cpu_count() or 1)) as pool:
        list(pool.map(partial(attempt, end=CHECKS_END), first))
    tables = [attempt(step, TIMINGS_END) for step in last]

    for name, output in failed:
        print(f"\n==== {name}", *output.splitlines()[-8:], sep="\n")
    for step, table in tables:
        if step.name not in dict(failed):
            print(f"\n{table}", end="")
    where = (
        "a rehearsal, which shows nothing of a real GPU"
        if args.rehearse
        else devices[0]["name"]
    )
    print(
        f"\n{len(failed)} of {len(first) + len(last)} steps failed in {time.monotonic() - start:.0f} s ({where})"
    )
    print(
        *(f"  {name}\n" for name, _ in failed),
        f"The whole output is in {args.log}.",
        sep="",
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
