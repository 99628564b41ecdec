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

from peers import NEW_TOKENS, SIZES, TRAIN_BATCH, TRAIN_LENGTH, VOCABULARY, prompt

ROOT = Path(__file__).resolve().parent.parent
OURS, PEERS = ROOT / "target/release/shardwise", ROOT / "benches/peers.py"
LAYERS = 12
MODEL = ROOT / f"target/benchmark/llama-{LAYERS}"
PREFILL, DECODE, TRAIN = (f"{name}_tokens_per_s" for name in ("prefill", "decode", "train"))


# The weights that are in matrix products: those of the layers, and the head.
LAYER_WEIGHTS, HEAD_WEIGHTS = LAYERS * 768 * (2 * 768 + 2 * 256 + 3 * 2048), VOCABULARY * 768


@dataclass
class Row:
    workload: str
    key: str
    ours: str
    peer: str
    target: float | None


TP, SINGLE, ALONE = "PyTorch TP", "PyTorch, one process", "our one rank, one thread"
LIMIT, TORCH_BF16 = "the machine's limit", "PyTorch bf16"
ROWS = [
    Row("decode, tp=2", DECODE, "our f32", "llama.cpp", 1.57),
    Row("decode, tp=2", DECODE, "our f32", LIMIT, 0.9),
    Row("decode, tp=2", DECODE, "our f32", TP, 5),
    Row("decode, tp=2", DECODE, "our f32", SINGLE, 1.5),
    Row("prefill, tp=2", PREFILL, "our f32", SINGLE, 1.5),
    Row("prefill, tp=2", PREFILL, "our f32", ALONE, 1.8),
    Row("prefill, tp=2", PREFILL, "our f32", LIMIT, None),
    Row("training, tp=2", TRAIN, "our f32", SINGLE, 1.4),
    Row("training, tp=2", TRAIN, "our f32", ALONE, 1.8),
    Row("training, tp=2", TRAIN, "our f32", LIMIT, None),
    Row("training, fsdp=2", TRAIN, "fsdp=2", SINGLE, 1.2),
    Row("bf16 decode, tp=2", DECODE, "bf16", "our f32", 1.6),
    Row("bf16 prefill, tp=2", PREFILL, "bf16", "our f32", 1),
    Row("bf16 training, tp=2", TRAIN, "bf16", "our f32", 1),
    Row("bf16 prefill, tp=2", PREFILL, "bf16", TORCH_BF16, 1.1),
    Row("bf16 training, tp=2", TRAIN, "bf16", TORCH_BF16, 1.1),
    *(
        Row(f"small {name}", f"{name}_us", "bench", "PyTorch DTensor", 25)
        for name in ("add", "matmul")
    ),
    *(
        Row(f"all-reduce of {size >> 10:,} KiB", f"all_reduce_{name}_us", "bench", "Open MPI", 1)
        for name, size in SIZES.items()
    ),
]


def processor() -> tuple[str, bool]:
    """Its description, and whether it has instructions that multiply bf16."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (it.partition(":") for it in lines)}
    flags = facts.get("flags", facts.get("Features", "")).split()
    known = [it for it in ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "bf16") if it in flags]
    name = [f"{key} {facts[key]}" for key in ("model name", "cpu family", "model") if key in facts]
    return ", ".join(name + known), any(flag.endswith("bf16") for flag in known)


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


def train(mesh: str, dtype: str = "f32") -> Any:
    work = ["--dtype", dtype, "--batch", TRAIN_BATCH, "--seq-len", TRAIN_LENGTH, "--steps", 4]
    return ours("train", mesh, "--no-save", "--model", MODEL, "--data", MODEL / "train.json", *work)


def llama_cpp() -> Any:
    work = ["-t", 2, "-p", 0, "-n", NEW_TOKENS - 1, "-d", len(prompt()), "-o", "json"]
    return {DECODE: call("llama-bench", "-m", f"{MODEL}.gguf", *work)[0]["avg_ts"]}


def limits() -> Any:
    """The tokens a second if the products' weights were only read, or only multiplied."""
    bench = ["cargo", "bench", "-q", "-p", "shardwise-tensor", "--bench", "kernels", "--", "limit"]
    lines = subprocess.check_output(bench, cwd=ROOT, text=True).splitlines()
    flops, bandwidth = (1e9 * float(line.split()[-2]) for line in lines)
    weights = LAYER_WEIGHTS + HEAD_WEIGHTS
    return {
        DECODE: bandwidth / (4 * weights),
        PREFILL: flops / (2 * LAYER_WEIGHTS),
        TRAIN: flops / (6 * weights),
    }


def peer(*words: object, launcher: tuple[object, ...] = (sys.executable,)) -> Any:
    return call(*launcher, PEERS, *words)


TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable)
RUNS: dict[str, Callable[[], Any]] = {
    "llama.cpp": llama_cpp,
    # A shared machine's bandwidth changes by the minute, so these three come together.
    "bf16": lambda: train("tp=2", "bf16") | generate("tp=2", "bf16"),
    LIMIT: limits,
    "our f32": lambda: generate("tp=2") | train("tp=2"),
    SINGLE: lambda: peer("single", MODEL, "float32"),
    "fsdp=2": lambda: train("fsdp=2"),
    TORCH_BF16: lambda: peer("single", MODEL, "bfloat16"),
    TP: lambda: peer("tp", MODEL, launcher=TORCHRUN),
    ALONE: lambda: generate("tp=1") | train("tp=1"),
    "PyTorch DTensor": lambda: peer("dispatch"),
    "bench": lambda: ours("bench", "tp=2"),
    "Open MPI": lambda: peer("mpi", launcher=MPIRUN),
}


def shown(row: Row, figure: float) -> str:
    digits = 0 if figure >= 100 else 1 if figure >= 10 else 2
    return f"{figure:,.{digits}f} {'µs' if row.key.endswith('_us') else 'tok/s'}"


def compare(rounds: int) -> list[tuple[str, float, float]]:
    """Prints the table, and gives the label, ratio and target of each row that has them."""
    description, has_bf16 = processor()
    # Without the instructions, PyTorch's bf16 takes ten minutes, and is no peer.
    runs = {name: run for name, run in RUNS.items() if has_bf16 or name != TORCH_BF16}
    reports = defaultdict(list)
    for number in range(1, rounds + 1):
        for name, run in runs.items():
            print(f"round {number} of {rounds}: {name}", file=sys.stderr)
            reports[name].append(run())

    def median(name: str, key: str) -> float:
        return float(statistics.median(report[key] for report in reports[name]))

    print(f"Processor: {description}\n")
    print("| workload | ours | against | theirs | ratio | target |\n|---|--:|---|--:|--:|--:|")
    bars = []
    for row in ROWS:
        mine, target = median(row.ours, row.key), f"{row.target:g}×" if row.target else ""
        if row.peer in runs:
            theirs = median(row.peer, row.key)
            ratio = theirs / mine if row.key.endswith("_us") else mine / theirs
            cells = [shown(row, theirs), f"{ratio:.2f}×", target]
            if row.target:
                cells[-1] += ", **missed**" if ratio < row.target else ""
                bars.append((f"{row.workload} / {row.peer}", ratio, row.target))
        else:
            cells = ["no bf16 instructions", "", f"{target}, **unmeasured**"]
        print("|", " | ".join([row.workload, shown(row, mine), row.peer, *cells]), "|")
    return bars


def draw(bars: list[tuple[str, float, float]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 5.5), layout="constrained")
    labels, ratios, targets = zip(*bars)
    colours = ["tab:blue" if ratio >= target else "tab:red" for _, ratio, target in bars]
    axes.barh(labels, ratios, color=colours)
    axes.plot(targets, labels, "k|", markersize=14, label="target")
    for label, ratio, target in bars:
        axes.text(1.06 * max(ratio, target), label, f"{ratio:.2f}×", va="center")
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
    bars = compare(args.rounds)
    if args.chart:
        draw(bars, args.chart)


if __name__ == "__main__":
    main()
