"""Measures many prompts at once, and training on records: its speed, and its memory on a large file.

It needs llama.cpp's `llama-batched-bench` on the path, and the packages of requirements.txt.
Run it on an idle machine; docs/performance.md describes the workloads.
"""

import json
import random
import statistics
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from compare import DECODE, MODEL, ROOT, TRAIN, call, ours, prepare
from peers import NEW_TOKENS, VOCABULARY

ROUNDS = 3
PROMPT_LENGTHS = range(8, 256, 16)
MEAN_PROMPT = sum(PROMPT_LENGTHS) // len(PROMPT_LENGTHS)
ROWS, ROW_LENGTH, STEPS = 8, 128, 9
# Records of 8 to 56 inputs, so that this many have as many as the full rows, on average.
RECORDS, RECORD_LENGTHS = 32, (8, 56)


def ids(count: int, vocabulary: int = VOCABULARY) -> list[int]:
    return random.choices(range(vocabulary), k=count)


def write(path: Path, records: Iterable[dict[str, list[int]]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def decode(prompts: Path) -> Any:
    work = ["--prompts", prompts, "--max-new-tokens", NEW_TOKENS, "--repeat", 1]
    return ours("generate", "tp=2", "--model", MODEL, *work)[DECODE]


def llama_cpp() -> Any:
    work = ["-npp", MEAN_PROMPT, "-ntg", NEW_TOKENS - 1, "-npl", len(PROMPT_LENGTHS), "-c", 4096]
    command = ["llama-batched-bench", "-m", f"{MODEL}.gguf", "-t", 2, "-tb", 2]
    return call(*command, *work, "--output-format", "jsonl")["speed_tg"]


def train(data: Path, batch: int, *words: object) -> Any:
    work = ["--data", data, "--batch", batch, "--seq-len", ROW_LENGTH, "--steps", STEPS]
    return ours("train", "tp=2", "--no-save", *work, *words)


def speeds(folder: Path) -> None:
    many = write(folder / "many.jsonl", ({"tokens": ids(length)} for length in PROMPT_LENGTHS))
    one = write(folder / "one.jsonl", [{"tokens": ids(MEAN_PROMPT)}])
    lengths = (random.randint(*RECORD_LENGTHS) + 1 for _ in range(RECORDS * STEPS))
    ragged = write(folder / "ragged.jsonl", ({"input_ids": ids(length)} for length in lengths))
    full = folder / "full.json"
    full.write_text(json.dumps(ids(ROWS * (ROW_LENGTH + 1) * STEPS)))
    runs: dict[str, Callable[[], float]] = {
        "decode, 16 prompts": lambda: decode(many),
        "decode, one prompt": lambda: decode(one),
        "decode, 16 prompts, llama.cpp": llama_cpp,
        "training, ragged records": lambda: train(ragged, RECORDS, "--model", MODEL)[TRAIN],
        "training, full rows": lambda: train(full, ROWS, "--model", MODEL)[TRAIN],
    }
    rounds = [[run() for run in runs.values()] for _ in range(ROUNDS)]
    for name, figures in zip(runs, zip(*rounds)):
        print(f"{name}: {statistics.median(figures):.1f} tok/s")


def memory(folder: Path) -> None:
    records = ({"input_ids": ids(random.randint(2, 60), 100)} for _ in range(1000))
    small, large = write(folder / "small.jsonl", records), folder / "large.jsonl"
    text = small.read_text()
    with large.open("w") as file:
        file.writelines(text for _ in range(10**9 // len(text) + 1))
    for data in small, large:
        report = train(data, RECORDS, "--shuffle", "--model", ROOT / "tests/cases/models/llama")
        print(f"{data.stat().st_size / 1e6:.1f} MB of records: {report['resident'] / 1e6:.0f} MB")


def main() -> None:
    random.seed(0)
    prepare()
    with tempfile.TemporaryDirectory() as folder:
        speeds(Path(folder))
        memory(Path(folder))


if __name__ == "__main__":
    main()
