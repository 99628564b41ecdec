"""Times one peer on one workload, and prints a JSON object. `compare.py` calls it.

usage: peers.py model DIR LAYERS | single DIR DTYPE | tp DIR | dispatch | mpi
`tp` runs under `torchrun --nproc-per-node 2`, and `mpi` under `mpirun -n 2`.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Figures = dict[str, float]

VOCABULARY = 32000
NEW_TOKENS = 33  # The first comes from the prefill, so 32 decode steps are timed.
TRAIN_BATCH, TRAIN_LENGTH = 4, 128
SIZES = {"4kib": 4 << 10, "256kib": 256 << 10, "16mib": 16 << 20}


def prompt(length: int = 256) -> list[int]:
    return [(7 * i + 3) % VOCABULARY for i in range(length)]


def median_seconds(work: Callable[[], object], batches: int, calls: int = 1) -> float:
    def batch() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls

    batch()
    return statistics.median(batch() for _ in range(batches))


def model(folder: str, layers: str) -> Figures:
    """A random Llama, of 125M parameters with 12 layers, as safetensors and as GGUF."""
    import gguf
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=int(layers),
        num_attention_heads=12,
        num_key_value_heads=4,
        bos_token_id=None,
        eos_token_id=None,
    )
    net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    net.save_pretrained(folder)
    tokens = [(11 * i + 5) % VOCABULARY for i in range(8192)]
    Path(folder, "train.json").write_text(json.dumps(tokens))

    # This copy is for timing alone: q and k are not in llama.cpp's order.
    writer = gguf.GGUFWriter(f"{folder}.gguf", "llama")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in net.state_dict().items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    return {"parameters": net.num_parameters()}


def generation(net: Any) -> Figures:
    import torch

    def once() -> tuple[float, float]:
        start = time.perf_counter()
        step = net(torch.tensor([prompt()]), use_cache=True, logits_to_keep=1)
        middle = time.perf_counter()
        for _ in range(NEW_TOKENS - 1):
            token = step.logits[:, -1:].argmax(-1)
            step = net(token, past_key_values=step.past_key_values, use_cache=True)
        end = time.perf_counter()
        return len(prompt()) / (middle - start), (NEW_TOKENS - 1) / (end - middle)

    with torch.no_grad():
        prefill, decode = map(statistics.median, zip(*[once() for _ in range(4)][1:]))
    return {"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}


def training(net: Any) -> Figures:
    import torch

    rows = torch.arange(TRAIN_BATCH * (TRAIN_LENGTH + 1)).reshape(TRAIN_BATCH, -1)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        logits = net(rows[:, :-1], use_cache=False).logits.flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, rows[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"train_tokens_per_s": TRAIN_BATCH * TRAIN_LENGTH / median_seconds(step, 3)}


def single(folder: str, dtype: str) -> Figures:
    import torch
    import transformers

    torch.set_num_threads(2)
    net = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    return generation(net) | training(net)


def tp(folder: str) -> Figures:
    import torch
    import transformers
    from torch.distributed.tensor import Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    net = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    styles = {ColwiseParallel: ("q", "k", "v", "gate", "up"), RowwiseParallel: ("o", "down")}
    plan = {
        f"model.layers.*.*.{name}_proj": style()
        for style, names in styles.items()
        for name in names
    }
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    net = parallelize_module(net, init_device_mesh("cpu", (2,)), plan)
    return generation(net)


def dispatch() -> Figures:
    import torch
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.set_num_threads(1)
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    mesh, piece = init_device_mesh("cpu", (4,)), torch.randn(8, 8)
    rows, whole = (DTensor.from_local(piece, mesh, [p]) for p in (Shard(0), Replicate()))
    return {
        "add_us": 1e6 * median_seconds(lambda: rows + rows, 9, 1000),
        "matmul_us": 1e6 * median_seconds(lambda: rows @ whole, 9, 1000),
    }


def mpi() -> Figures:
    import numpy
    from mpi4py import MPI

    def all_reduce(size: int) -> float:
        sent, received = numpy.random.rand(2, size // 4).astype("f4")
        work = partial(MPI.COMM_WORLD.Allreduce, sent, received)
        return 1e6 * median_seconds(work, 9, 5 if size > 1 << 20 else 100)

    return {f"all_reduce_{name}_us": all_reduce(size) for name, size in SIZES.items()}


if __name__ == "__main__":
    peers: list[Callable[..., Figures]] = [model, single, tp, dispatch, mpi]
    figures = {peer.__name__: peer for peer in peers}[sys.argv[1]](*sys.argv[2:])
    if os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "0")) == "0":
        print(json.dumps(figures))
