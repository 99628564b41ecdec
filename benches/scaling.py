"""Measures how time and memory grow with ten times the context, the layers or the ranks.

It prints a Markdown table. The work is the FLOPs that `shardwise estimate` counts for one rank
doing it all. Run it as compare.py is run.
"""

import time
from pathlib import Path

from compare import DECODE, MODEL, OURS, PREFILL, ROOT, call, generate, model, prepare
from peers import NEW_TOKENS

Sample = tuple[float, float, float]
"""Work, seconds and peak resident bytes."""


def generation(folder: Path, length: int, ranks: int) -> Sample:
    report = generate(f"tp={ranks}", length=length, folder=folder)
    seconds = length / report[PREFILL] + (NEW_TOKENS - 1) / report[DECODE]
    sizes = ["--batch", 1, "--seq-len", length, "--max-new-tokens", NEW_TOKENS]
    work = call(OURS, "estimate", "--json", "--model", folder, *sizes)["flops"]
    return work, seconds, report["resident"]


def dry_run(replicas: int) -> Sample:
    """One rank's step is the same in any number of replicas."""
    config, start = ROOT / "tests/cases/llama-405b.json", time.perf_counter()
    sizes = ["--mesh", f"dp={replicas},fsdp=128,tp=8", "--batch", 128 * replicas, "--seq-len", 8192]
    report = call(OURS, "estimate", "--json", "--model", config, *sizes)
    return report["flops"], time.perf_counter() - start, report["resident"]


def main() -> None:
    prepare()
    cases = {
        "prompt of 200 and 2,000 tokens": [generation(MODEL, n, 2) for n in (200, 2000)],
        "3 and 30 layers": [generation(model(n), 256, 2) for n in (3, 30)],
        "tp=2 and tp=20, as threads": [generation(MODEL, 256, n) for n in (2, 20)],
        "dry run of 16,384 and 163,840 ranks": [dry_run(n) for n in (16, 160)],
    }
    print("| case | work | time | memory |\n|---|--:|--:|--:|")
    for name, ((work, seconds, size), (more_work, more_seconds, more_size)) in cases.items():
        print(
            f"| {name} | {more_work / work:.1f}× "
            f"| {seconds:.2f} to {more_seconds:.2f} s, {more_seconds / seconds:.1f}× "
            f"| {size / 1e6:,.0f} to {more_size / 1e6:,.0f} MB, {more_size / size:.1f}× |"
        )


if __name__ == "__main__":
    main()
