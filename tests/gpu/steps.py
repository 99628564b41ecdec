"""What the check does, as steps in rounds. The most telling come first."""

import json
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from job import Failure, Variables, nccl_ranks, together
from race import Race

HERE = Path(__file__).resolve().parent
BIN, CASES = HERE / "bin", HERE / "cases"
SHARDWISE = BIN / "shardwise"
TWINS = [SHARDWISE, "doctor", "--device", "cuda"]
KERNEL_TESTS = [BIN / "cuda", "--skip", "stand_in"]

# Tests of tests/faults/nccl_processes.rs that run on the real NCCL, and their processes.
NCCL_TESTS = [
    ("a_process_for_each_gpu_runs_every_collective", 2),
    ("a_process_for_each_gpu_runs_every_collective", 4),
    ("every_fault_is_reported_when_the_calls_have_reached_nccl", 2),
    ("nothing_that_comes_of_a_mismatch_is_read_by_any_rank", 3),
    ("streams_that_wait_in_a_cycle_are_reported_across_processes", 4),
    ("a_killed_process_is_named_by_the_others", 3),
]
# The meshes of two and of four ranks on which each subcommand runs the tiny models.
MESHES = {"generate": ("tp=2", "tp=4"), "train": ("dp=2", "fsdp=2,tp=2")}
SANITIZER_TOOLS = [
    "memcheck --track-stream-ordered-races all",
    "racecheck",
    "synccheck",
    "initcheck",
]


@dataclass
class Step:
    name: str
    # The most that it may take, so that one hang leaves time for the others.
    seconds: int
    # Takes the deadline, and gives what is worth keeping of the output.
    body: Callable[[float], str]


@dataclass
class Round:
    # Seconds from the start of the check by which it ends. One that ends early leaves time over.
    end: int
    # Timings have the GPU to themselves.
    is_timed: bool
    steps: list[Step]


def one_gpu() -> Variables:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return {"CUDA_VISIBLE_DEVICES": first, "STANDIN_DEVICES": "1"}


def tests(
    command: Sequence[object], each: Sequence[Variables], deadline: float, victim: int | None = None
) -> str:
    output = together(command, each, deadline, victim)
    if not re.search(r"ok\. [1-9]\d* passed", output):
        raise Failure(f"{output}no test ran")
    return output


def kernels(deadline: float) -> str:
    """A fault spoils the GPU's context for later tests, so failed ones also run alone."""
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


def operator_programs(samples: int, deadline: float) -> str:
    # On one GPU: there are over a thousand jobs, and NCCL is slow to start each.
    variables = {
        **one_gpu(),
        "SHARDWISE_CASES": str(CASES / "operators.jsonl"),
        "SHARDWISE_TEST_DEVICE": "cuda",
        "SHARDWISE_TEST_SAMPLES": str(samples),
    }
    return tests([BIN / "reference"], [variables], deadline)


def nccl_test(name: str, ranks: int, gpus: int, deadline: float) -> str:
    victim = ranks - 1 if "killed" in name else None
    variables = {"SHARDWISE_TEST_IS_A_RANK": "1", "VICTIM": str(victim)}
    each = [{**rank, **variables} for rank in nccl_ranks(ranks, gpus)]
    command = [BIN / "faults", "--ignored", "--exact", f"nccl_processes::{name}"]
    return tests(command, each, deadline, victim)


@dataclass
class TinyModel:
    """Generates or trains, and compares the report with PyTorch's answers."""

    verb: str
    case: dict[str, Any]
    mesh: str
    backend: str
    processes: int
    gpus: int

    def __call__(self, deadline: float) -> str:
        case = self.case
        options = f"--mesh {self.mesh} --backend {self.backend} --device cuda --json"
        command = [SHARDWISE, self.verb, "--model", CASES / case["model"]]
        if self.verb == "generate":
            answers = ["tokens", "logprobs"]
            command += ["--tokens", ",".join(map(str, case["prompt_tokens"]))]
            command += ["--max-new-tokens", len(case["tokens"])]
        else:
            answers = ["losses", "grad_norms"]
            command += ["--no-save", "--data", CASES / case["data"]]
            for key in ("steps", "batch", "seq_len", "lr"):
                command += ["--" + key.replace("_", "-"), case[key]]
        each = nccl_ranks(self.processes, self.gpus) if self.processes > 1 else [{}]
        output = together([*command, *options.split()], each, deadline)
        report, close = json.loads(output), partial(math.isclose, abs_tol=1e-3)
        for key in answers:
            got, wanted = report[key], case[key]
            if len(got) != len(wanted) or not all(map(close, got, wanted)):
                raise Failure(f"the {key} are {got}, not {wanted}")
        return output


def tiny_models(gpus: int) -> Iterator[Step]:
    for verb, (two, four) in MESHES.items():
        ways = [("tp=3", "threads", 1), (two, "nccl", 2), (four, "nccl", 4)]
        if gpus > 1:
            ways.append((two, "nccl", 1))
        for case in map(json.loads, (CASES / f"{verb}.jsonl").read_text().splitlines()):
            for mesh, backend, processes in ways:
                where = "processes" if processes > 1 else "one process"
                name = f"{verb} {case['model']}, {mesh} on {backend} in {where}"
                body = TinyModel(verb, case, mesh, backend, processes, gpus)
                yield Step(name, 40, body)


def sanitized(name: str, command: Sequence[object], tools: Sequence[str]) -> Iterator[Step]:
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    for tool in tools:
        # A test is refused memory on purpose.
        options = f"--tool {tool} --error-exitcode 1 --report-api-errors no".split()
        body = partial(together, [program, *options, *command], [one_gpu()])
        yield Step(f"{name} under {options[1]}", 120, body)


def rounds(gpus: int, race: Race) -> list[Round]:
    """Within each round, the steps start in the order given."""
    rehearse = race.rehearse
    nccl = [
        Step(f"nccl, {ranks} processes: {test}", 75, partial(nccl_test, test, ranks, gpus))
        for test, ranks in NCCL_TESTS
    ]
    plain = partial(tests, KERNEL_TESTS, [{"SHARDWISE_KERNELS": "plain"}])
    first = [
        Step("tuned kernels against their twins", 110, partial(together, TWINS, [one_gpu()])),
        Step("kernels against the CPU", 110, kernels),
        Step("workload: making the model", 90, race.prepare),
        nccl[0],
        Step("plain kernels against the CPU", 110, plain),
    ]
    timings = [sys.executable, HERE / "timings.py", *(["--rehearse"] if rehearse else [])]
    timed = [
        Step("workload: ours", 70, partial(race.run, "ours", None)),
        Step("timings of kernels", 50, partial(together, timings, [{}])),
        Step("workload: eager PyTorch", 60, partial(race.run, "eager", None)),
    ]
    rest = [
        Step("operator programs", 150, partial(operator_programs, 1 if rehearse else 4)),
        *nccl[1:],
        *tiny_models(gpus),
    ]
    if not rehearse:
        large = partial(tests, [*KERNEL_TESTS, "--ignored"], [{}])
        rest = [
            *sanitized("tuned kernels", TWINS, SANITIZER_TOOLS),
            Step("kernels at full size", 120, large),
            *rest,
            *sanitized("all kernels", KERNEL_TESTS, SANITIZER_TOOLS),
        ]
    compiled = [
        Step(f"workload: compiled PyTorch, {part}", 120, partial(race.run, "compiled", part))
        for part in ("train", "generate")
    ]
    return [
        Round(120, False, first),
        Round(260, True, timed),
        Round(390, False, rest),
        Round(470, True, compiled),
    ]
