"""Prints the times of tensor/benches/gpu.rs beside PyTorch's, and beside the copy bandwidth."""

import argparse
import itertools
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.nn import attention, functional

BENCH = Path(__file__).resolve().parent / "bin" / "gpu"

Cases = Iterator[tuple[str, Callable[[], object]]]


@dataclass
class Sizes:
    device: str
    batch: int
    positions: int
    width: int
    vocabulary: int

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.rand(shape, dtype=dtype, device=self.device)

    def in_turn(self, *shape: int) -> Callable[[], torch.Tensor]:
        return partial(next, itertools.cycle([self.random(*shape) for _ in range(8)]))


def microseconds(run: Callable[[], object], device: str) -> float:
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


def gradients(out: torch.Tensor, *leaves: torch.Tensor) -> Callable[[], object]:
    return partial(torch.autograd.grad, out, leaves, torch.rand_like(out), retain_graph=True)


def attention_cases(at: Sizes, size: int) -> Cases:
    heads = max(at.width // 64, 4)
    q, k, v = (
        at.random(at.batch, at.positions, count, size).transpose(1, 2)
        for count in (heads, heads // 4, heads // 4)
    )
    attend = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        yield f"attention {size}", partial(attend, q, k, v, is_causal=True)
        yield f"attention {size} of one query", partial(attend, q[:1, :, :1], k[:1], v[:1])
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]
        yield f"attention {size} backward", gradients(attend(*leaves, is_causal=True), *leaves)


def activation_cases(at: Sizes) -> Cases:
    rows, width = at.batch * at.positions, at.width
    x, inner, weight = at.in_turn(rows, width), at.in_turn(rows, 4 * width), at.random(width)
    small, matrix = at.random(8, 8, dtype=torch.float32), at.random(4 * width, width)
    yield "small add", lambda: small + small
    yield "add", lambda: x() + x()
    yield "silu", lambda: functional.silu(inner())
    yield "swiglu", lambda: functional.silu(inner()) * inner()
    yield "cast to f32", lambda: inner().float()
    yield "transpose", lambda: inner().t().contiguous()
    yield "softmax", lambda: inner().softmax(1)
    yield "rms norm", lambda: functional.rms_norm(x(), [width], weight, 1e-5)
    leaf, scale = x().clone().requires_grad_(), weight.clone().requires_grad_()
    normed = functional.rms_norm(leaf, [width], scale, 1e-5)
    yield "rms norm backward", gradients(normed, leaf, scale)
    heads = (at.batch, at.positions, width // 64, 64)
    yield "split heads", lambda: x().view(heads).transpose(1, 2).contiguous()
    yield "linear", lambda: functional.linear(x(), matrix)
    yield "weight gradient in f32", lambda: (inner().t() @ x()).float()
    yield "linear of one row", lambda: functional.linear(x()[:1], matrix)


def parameter_cases(at: Sizes) -> Cases:
    table = at.random(at.vocabulary, at.width, dtype=torch.float32)
    ids = torch.randint(at.vocabulary, (at.batch * at.positions,), device=at.device)
    yield "copy", table.clone
    yield "cast to bf16", table.bfloat16
    yield "embedding", partial(functional.embedding, ids, table.bfloat16())
    yield "embedding backward", gradients(functional.embedding(ids, table.requires_grad_()), table)
    params = [at.random(4 * at.width, at.width, dtype=torch.float32) for _ in range(16)]
    for param in params:
        param.grad = param.clone()
    yield "gradient norm", partial(torch.nn.utils.get_total_norm, params)
    yield "adamw", torch.optim.AdamW(params, fused=True).step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny, with PyTorch on the CPU")
    rehearse = parser.parse_args().rehearse
    sizes = (1, 20, 64, 99) if rehearse else (4, 2048, 2048, 128256)
    at = Sizes("cpu" if rehearse else "cuda", *sizes)
    ours = subprocess.run([BENCH, *map(str, sizes)], check=True, stdout=subprocess.PIPE, text=True)
    rows = [line.split("\t") for line in ours.stdout.splitlines()]
    cases = itertools.chain(
        attention_cases(at, 64), attention_cases(at, 128), activation_cases(at), parameter_cases(at)
    )
    theirs = {name: microseconds(run, at.device) for name, run in cases}

    bandwidth = int(rows[0][2]) / float(rows[0][1])
    print(f"A copy moves {bandwidth / 1e3:.0f} GB/s. PyTorch's attention is its flash back end.")
    print(f"{'microseconds':<30}{'Shardwise':>11}{'PyTorch':>11}{'speed':>8}{'of a copy':>11}")
    for name, took, moved in rows:
        beside = (
            f"{theirs[name]:>11.1f}{theirs[name] / float(took):>7.2f}x" if name in theirs else ""
        )
        share = f"{int(moved) / float(took) / bandwidth:>11.0%}" if int(moved) else ""
        print(f"{name:<30}{took:>11}{beside:19}{share}")


if __name__ == "__main__":
    main()
