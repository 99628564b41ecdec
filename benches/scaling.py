"""Measures how time and memory grow with ten times the context, the layers or the ranks.

It prints a Markdown table. The work is the FLOPs that `shardwise estimate` counts for one rank
doing it all. Run it as compare.py is run.
"""

import time
from pathlib import Path

from compare import DECODE, MODEL, OURS, PREFILL, ROOT, call, generate, model, prepare

Sample = tuple[float, float, float]
"""Work, seconds and peak resident bytes."""


def generation(folder: Path, length: int, ranks: int) -> dict[str, Sample]:
    def flops(new_tokens: int) -> float:
        sizes = ["--batch", 1, "--seq-len", length, "--max-new-tokens", new_tokens]
        return float(call(OURS, "estimate", "--json", "--model", folder, *sizes)["flops"])

    report = generate(f"tp={ranks}", length=length, folder=folder)
    return {
        "prefill": (flops(1), length / report[PREFILL], report["resident"]),
        "a decode step": (flops(2), 1 / report[DECODE], report["resident"]),
    }


def dry_run(replicas: int) -> dict[str, Sample]:
    """One rank's step is the same in any number of replicas."""
    config, start = ROOT / "tests/cases/llama-405b.json", time.perf_counter()
    sizes = ["--mesh", f"dp={replicas},fsdp=128,tp=8", "--batch", 128 * replicas, "--seq-len", 8192]
    report = call(OURS, "estimate", "--json", "--model", config, *sizes)
    return {"dry run": (report["flops"], time.perf_counter() - start, report["resident"])}


def main() -> None:
    prepare()
    cases = {
        "prompt of 200 and 2,000 tokens": [generation(MODEL, n, 2) for n in (200, 2000)],
        "3 and 30 layers": [generation(model(n), 256, 2) for n in (3, 30)],
        "tp=2 and tp=20, as threads": [generation(MODEL, 256, n) for n in (2, 20)],
        "16,384 and 163,840 ranks": [dry_run(n) for n in (16, 160)],
    }
    print("| case | timed | work | time | peak memory |\n|---|---|--:|--:|--:|")
    for name, (small, large) in cases.items():
        for timed, (work, seconds, size) in small.items():
            more_work, more_seconds, more_size = large[timed]
            print(
                f"| {name} | {timed} | {more_work / work:.1f}× "
                f"| {1e3 * seconds:,.0f} to {1e3 * more_seconds:,.0f} ms, {more_seconds / seconds:.1f}× "
                f"| {size / 1e6:,.0f} to {more_size / 1e6:,.0f} MB, {more_size / size:.1f}× |"
            )


if __name__ == "__main__":
    main()
