"""Runs Shardwise and its peers in turn, and prints the ratios as a Markdown table.

It needs Open MPI, llama.cpp's `llama-bench` on the path, and the packages of requirements.txt.
Run it on an idle machine; docs/performance.md describes the workloads.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peers import NEW_TOKENS, SIZES, TRAIN_BATCH, TRAIN_LENGTH, prompt

ROOT = Path(__file__).resolve().parent.parent
OURS, PEERS = ROOT / "target/release/shardwise", ROOT / "benches/peers.py"
LAYERS = 12
MODEL = ROOT / f"target/benchmark/llama-{LAYERS}"
PREFILL, DECODE, TRAIN = (f"{name}_tokens_per_s" for name in ("prefill", "decode", "train"))


@dataclass
class Row:
    workload: str
    key: str
    ours: str
    peer: str
    target: float


TP, SINGLE, ALONE = "PyTorch TP", "PyTorch, one process", "our one rank, one thread"
ROWS = [
    Row("decode, tp=2", DECODE, "tp=2", "llama.cpp", 1),
    Row("decode, tp=2", DECODE, "tp=2", TP, 5),
    Row("decode, tp=2", DECODE, "tp=2", SINGLE, 1.5),
    Row("prefill, tp=2", PREFILL, "tp=2", SINGLE, 1.2),
    Row("training, tp=2", TRAIN, "tp=2", SINGLE, 1.2),
    Row("training, fsdp=2", TRAIN, "fsdp=2", SINGLE, 1),
    Row("prefill, tp=2", PREFILL, "tp=2", ALONE, 1.8),
    Row("training, tp=2", TRAIN, "tp=2", ALONE, 1.8),
    Row("bf16 decode, tp=2", DECODE, "bf16", "our f32", 1.6),
    Row("bf16 prefill, tp=2", PREFILL, "bf16", "PyTorch bf16", 1),
    *(
        Row(f"small {name}", f"{name}_us", "bench", "PyTorch DTensor", 20)
        for name in ("add", "matmul")
    ),
    *(
        Row(f"all-reduce of {size >> 10:,} KiB", f"all_reduce_{name}_us", "bench", "Open MPI", 1)
        for name, size in SIZES.items()
    ),
]


def call(*words: object) -> Any:
    """The JSON that a command prints. An object gains the process's peak resident size."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen([str(word) for word in words], stdout=out, stderr=err, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{err.read()}\n{words[0]} failed")
        report = json.load(out)
    return report | {"resident": usage.ru_maxrss << 10} if isinstance(report, dict) else report


def model(layers: int) -> Path:
    """The folder of the benchmark model with this many layers, which is made at first use."""
    folder = MODEL.with_name(f"llama-{layers}")
    if not folder.with_suffix(".gguf").exists():
        peer("model", folder, layers)
    return folder


def prepare() -> None:
    subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    model(LAYERS)


def ours(command: str, mesh: str, *words: object) -> Any:
    return call(OURS, command, "--json", "--threads", 1, "--mesh", mesh, *words)


def generate(mesh: str, dtype: str = "f32", length: int = 256, folder: Path = MODEL) -> Any:
    work = ["--tokens", ",".join(map(str, prompt(length))), "--max-new-tokens", NEW_TOKENS]
    return ours("generate", mesh, "--model", folder, "--dtype", dtype, "--repeat", 3, *work)


def train(mesh: str) -> Any:
    work = ["--batch", TRAIN_BATCH, "--seq-len", TRAIN_LENGTH, "--steps", 4]
    return ours("train", mesh, "--no-save", "--model", MODEL, "--data", MODEL / "train.json", *work)


def llama_cpp() -> Any:
    work = ["-t", 2, "-p", 0, "-n", NEW_TOKENS - 1, "-d", len(prompt()), "-o", "json"]
    return {DECODE: call("llama-bench", "-m", f"{MODEL}.gguf", *work)[0]["avg_ts"]}


def peer(*words: object, launcher: tuple[object, ...] = (sys.executable,)) -> Any:
    return call(*launcher, PEERS, *words)


TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable)
RUNS: dict[str, Callable[[], Any]] = {
    "llama.cpp": llama_cpp,
    "tp=2": lambda: generate("tp=2") | train("tp=2"),
    SINGLE: lambda: peer("single", MODEL, "float32"),
    "fsdp=2": lambda: train("fsdp=2"),
    TP: lambda: peer("tp", MODEL, launcher=TORCHRUN),
    ALONE: lambda: generate("tp=1") | train("tp=1"),
    "our f32": lambda: generate("tp=2"),
    "bf16": lambda: generate("tp=2", "bf16"),
    "PyTorch bf16": lambda: peer("single", MODEL, "bfloat16"),
    "PyTorch DTensor": lambda: peer("dispatch"),
    "bench": lambda: ours("bench", "tp=2"),
    "Open MPI": lambda: peer("mpi", launcher=MPIRUN),
}


def compare(rounds: int) -> list[float]:
    """Prints the table, and gives each row's ratio."""
    reports = defaultdict(list)
    for number in range(1, rounds + 1):
        for name, run in RUNS.items():
            print(f"round {number} of {rounds}: {name}", file=sys.stderr)
            reports[name].append(run())

    print("| workload | ours | against | theirs | ratio | target |\n|---|--:|---|--:|--:|--:|")
    ratios = []
    for row in ROWS:
        mine, theirs = (
            statistics.median(report[row.key] for report in reports[name])
            for name in (row.ours, row.peer)
        )
        is_time = row.key.endswith("_us")
        ratios.append(theirs / mine if is_time else mine / theirs)
        shown = [
            f"{x:,.{0 if x >= 100 else 1 if x >= 10 else 2}f} {'µs' if is_time else 'tok/s'}"
            for x in (mine, theirs)
        ]
        target = f"{row.target:g}×" + (", **missed**" if ratios[-1] < row.target else "")
        print(
            f"| {row.workload} | {shown[0]} | {row.peer} | {shown[1]} | {ratios[-1]:.2f}× | {target} |"
        )
    return ratios


def draw(ratios: list[float], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    labels = [f"{row.workload} / {row.peer}" for row in ROWS]
    colours = ["tab:blue" if ratio >= row.target else "tab:red" for row, ratio in zip(ROWS, ratios)]
    axes.barh(labels, ratios, color=colours)
    axes.plot([row.target for row in ROWS], labels, "k|", markersize=14, label="target")
    for row, ratio, label in zip(ROWS, ratios, labels):
        axes.text(1.06 * max(ratio, row.target), label, f"{ratio:.2f}×", va="center")
    axes.set(xscale="log", xlim=(0.5, 100), xlabel="times as fast")
    axes.set_xticks([1, 2, 5, 10, 20, 50], labels=["1", "2", "5", "10", "20", "50"])
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="figures are medians over these")
    parser.add_argument("--chart", type=Path, help="also draw the ratios, as an SVG file")
    args = parser.parse_args()
    prepare()
    ratios = compare(args.rounds)
    if args.chart:
        draw(ratios, args.chart)


if __name__ == "__main__":
    main()
