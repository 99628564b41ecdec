"""Prints our times beside PyTorch's, for tensor/benches/gpu.rs and for generation."""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

BIN = Path(__file__).resolve().parent / "bin"

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
Case = Callable[[], object]


def microseconds(run: Case, device: str) -> float:
    """The mean of the first burst that is long enough, as the Rust side measures it."""

    def burst(runs: int) -> float:
        began = time.perf_counter()
        for _ in range(runs):
            run()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    burst(1)
    runs = 2
    while (elapsed := burst(runs)) < 0.05:
        runs *= 2
    return elapsed * 1e6 / runs


def kernel_cases(device: str, positions: int, heads: int, size: int) -> dict[str, Case]:
    def random(*shape: int, dtype: str = "bf16") -> torch.Tensor:
        return torch.rand(shape, dtype=DTYPES[dtype], device=device)

    width = heads * size
    small, x, weight = (random(8, 8, dtype="f32"), random(positions, width), random(width))
    ids = torch.randint(positions, (positions,), device=device)
    q = random(1, heads, positions, size)
    kv = random(1, heads // 4, positions, size)
    attention = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    leaves = [each.clone().requires_grad_() for each in (q, kv, kv)]
    out = attention(leaves[0], leaves[1], leaves[2], is_causal=True)
    param = x.float().requires_grad_()
    param.grad = x.float()
    cases: dict[str, Case] = {
        "small add": lambda: small + small,
        "add": lambda: x + x,
        "swiglu": lambda: functional.silu(x) * x,
        "cast to f32": x.float,
        "transpose": lambda: x.t().contiguous(),
        "softmax": lambda: x.softmax(1),
        "rms norm": lambda: functional.rms_norm(x, [width], weight, 1e-5),
        "row sums": lambda: x.sum(1),
        "column sums": lambda: x.sum(0),
        "row maxima": lambda: x.max(1),
        "index select": lambda: x.index_select(0, ids),
        "index add": lambda: x.index_add(0, ids, x),
        "attention": lambda: attention(q, kv, kv, is_causal=True),
        "attention backward": lambda: torch.autograd.grad(out, leaves, q, retain_graph=True),
        "attention of one query": partial(attention, q[:, :, :1], kv, kv),
        "adamw": torch.optim.AdamW([param], fused=True).step,
    }
    for dtype in DTYPES:
        rows, matrix = (random(positions, width, dtype=dtype), random(width, width, dtype=dtype))
        cases[f"linear {dtype}"] = partial(functional.linear, rows, matrix)
        cases[f"linear of one row {dtype}"] = partial(functional.linear, rows[:1], matrix)
    return cases


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def show(name: str, ours: float, theirs: float) -> None:
    print(f"{name:<28}{ours:>12.1f}{theirs:>12.1f}{ours / theirs:>8.2f}", flush=True)


def kernels(device: str, small: bool) -> None:
    sizes = (8, 4, 8) if small else (2048, 32, 128)
    lines = output_of(BIN / "gpu", *sizes).splitlines()
    cases = kernel_cases(device, *sizes)
    for name, ours in (line.split("\t") for line in lines):
        show(name, float(ours), microseconds(cases[name], device))


def generation(device: str, small: bool) -> None:
    """A Llama with random weights in bf16, of about half a billion parameters."""
    import transformers

    width, layers, vocabulary, prompt, new = (
        (64, 1, 99, 8, 4) if small else (2048, 8, 32000, 512, 64)
    )
    config = transformers.AutoConfig.for_model(
        "llama",
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=vocabulary,
    )
    maker: Any = transformers.AutoModelForCausalLM
    with torch.device(device):
        model = maker.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokens = ",".join(map(str, range(prompt)))
        options = (
            f"--device cuda --dtype bf16 --json --repeat 3 --stop-tokens= --max-new-tokens {new}"
        )
        command = [BIN / "shardwise", "generate", "--model", folder, "--tokens", tokens]
        ours = json.loads(output_of(*command, *options.split()))

    def theirs(count: int) -> float:
        ids = torch.arange(prompt, device=device)[None]
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return microseconds(partial(model.generate, ids, do_sample=False, **lengths), device)

    first = theirs(1)
    show("prefill, a token", 1e6 / ours["prefill_tokens_per_s"], first / prompt)
    show("decode, a token", 1e6 / ours["decode_tokens_per_s"], (theirs(new) - first) / (new - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["kernels", "generation"])
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes, and PyTorch on the CPU"
    )
    args = parser.parse_args()
    print(f"{'microseconds':<28}{'Shardwise':>12}{'PyTorch':>12}{'ratio':>8}", flush=True)
    part = kernels if args.part == "kernels" else generation
    part("cpu" if args.rehearse else "cuda", args.rehearse)


if __name__ == "__main__":
    main()
