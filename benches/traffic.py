"""Counts the launches of a 1B Llama's steps on a GPU, and the bytes that they read and write.

It needs no GPU: the stand-in writes each launch down, and computes nothing. A product counts its
three matrices, and another launch each buffer that it is given, once and whole, but for those in
TOUCHED. What a kernel finds again in the cache is not counted again.
"""

import argparse
import json
import os
import struct
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WIDTH, KV_WIDTH, INNER, LAYERS, VOCABULARY = 2048, 512, 8192, 16, 128256
BATCH, LENGTH = 4, 2048

# Kernels that touch a part of a buffer or update one in place, by the sizes of their buffers.
TOUCHED: dict[str, Callable[[list[int]], int]] = {
    "gather": lambda sizes: 2 * sizes[0],
    "scatter": lambda sizes: 2 * sizes[2],
    "copy": lambda sizes: 2 * min(sizes) if min(sizes) > 8 else sum(sizes),
    # The f32 rows that the bf16 terms are added to are read and written.
    "scatter_add": lambda sizes: 5 * sizes[2],
    "index_add": lambda sizes: 5 * sizes[2],
    # The gradient is read, and the value and its moments are read and written.
    "adamw": lambda sizes: 7 * sum(sizes) // 4,
}
NO_LAUNCHES = ("upload", "download", "allocate")


def write_model(folder: Path) -> None:
    """Its weights are a hole in the file."""
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    }
    layer = {"input_layernorm": [WIDTH], "post_attention_layernorm": [WIDTH]}
    layer |= {f"self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qo"}
    layer |= {f"self_attn.{name}_proj": [KV_WIDTH, WIDTH] for name in "kv"}
    layer |= {f"mlp.{name}_proj": [INNER, WIDTH] for name in ("gate", "up")}
    layer |= {"mlp.down_proj": [WIDTH, INNER]}
    shapes = {"embed_tokens": [VOCABULARY, WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.{at}.{name}": dims for at in range(LAYERS) for name, dims in layer.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape[0] * (shape[1:] or [1])[0]
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        header[f"model.{name}.weight"] = entry
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "train.json").write_text(json.dumps([1] * (BATCH * (LENGTH + 1) * 3)))


def count(binary: Path, folder: Path, options: list[str]) -> tuple[Counter[str], Counter[str]]:
    """The launches and the bytes of one run, by kernel."""
    ledger = folder / "ledger"
    ledger.write_text("")
    command = [str(ROOT / "tests/gpu/stand-in"), str(binary), *options]
    command += ["--model", str(folder), "--device", "cuda", "--eager"]
    variables = {"STANDIN_LEDGER": str(ledger), "STANDIN_DEVICES": "1", "SHARDWISE_NO_SAVE": "1"}
    subprocess.run(command, check=True, capture_output=True, env=os.environ | variables)
    launches, moved = Counter[str](), Counter[str]()
    for name, _, *sizes in map(str.split, ledger.read_text().splitlines()):
        if name not in NO_LAUNCHES:
            launches[name] += 1
            moved[name] += TOUCHED.get(name.removeprefix("tuned_"), sum)(list(map(int, sizes)))
    return launches, moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", nargs="?", type=Path, default=ROOT / "target/release/shardwise")
    binary = parser.parse_args().binary
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder)
        generate = ["generate", "--dtype", "bf16", "--tokens", ",".join(["1"] * LENGTH)]
        train = ["train", "--compute-dtype", "bf16", "--data", str(folder / "train.json")]
        train += ["--no-save", "--batch", str(BATCH), "--seq-len", str(LENGTH)]
        runs = {"decode": [*generate, "--max-new-tokens"], "training": [*train, "--steps"]}
        for title, options in runs.items():
            # The first run makes the tuned kernels' trials. The others differ by one step.
            _, fewer, more = (count(binary, folder, [*options, steps]) for steps in "223")
            launches, moved = more[0] - fewer[0], more[1] - fewer[1]
            print(f"A {title} step: {launches.total()} launches, {moved.total() / 1e9:.3f} GB")
            for kernel in sorted(launches, key=lambda kernel: -moved[kernel]):
                print(f"  {kernel:<30}{launches[kernel]:>6}{moved[kernel] / 1e9:>10.3f}")


if __name__ == "__main__":
    main()
