"""Times generation and training of a random Llama of 1B parameters in bf16, on one GPU.

`model` writes it and its data into the folder. The others print one JSON object, with speeds in
tokens a second. `compiled` is torch.compile, which replays CUDA graphs in decoding.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SHARDWISE = Path(__file__).resolve().parent / "bin" / "shardwise"
STEPS = 6


@dataclass
class Workload:
    folder: Path
    # PyTorch's.
    device: str = "cuda"
    width: int = 2048
    layers: int = 16
    vocabulary: int = 128256
    batch: int = 4
    length: int = 2048
    new_tokens: int = 65

    @property
    def prompt(self) -> list[int]:
        return [(7 * at + 3) % min(self.vocabulary, 32000) for at in range(self.length)]

    def write(self) -> dict[str, Any]:
        import torch
        import transformers

        config = transformers.LlamaConfig(
            hidden_size=self.width,
            intermediate_size=4 * self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.width // 64,
            num_key_value_heads=self.width // 256,
            vocab_size=self.vocabulary,
            max_position_embeddings=131072,
            tie_word_embeddings=True,
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(self.folder)
        ids = torch.randint(self.vocabulary, (self.batch * (self.length + 1) * STEPS,))
        (self.folder / "train.json").write_text(json.dumps(ids.tolist()))
        return {"parameters": model.num_parameters()}

    def run_ours(self, verb: str, *options: object) -> Any:
        command = [SHARDWISE, verb, "--model", self.folder, "--device", "cuda", "--json", *options]
        variables = os.environ | {"SHARDWISE_NO_SAVE": "1"}
        return json.loads(subprocess.check_output([str(word) for word in command], env=variables))

    def generate_ours(self) -> dict[str, Any]:
        options = f"--dtype bf16 --max-new-tokens {self.new_tokens} --stop-tokens= --repeat 3"
        prompt = ",".join(map(str, self.prompt))
        made = self.run_ours("generate", "--tokens", prompt, *options.split())
        return {"prefill": made["prefill_tokens_per_s"], "decode": made["decode_tokens_per_s"]}

    def train_ours(self) -> dict[str, Any]:
        options = f"--batch {self.batch} --seq-len {self.length} --steps {STEPS} --lr 2e-5"
        data = self.folder / "train.json"
        run = self.run_ours(
            "train", "--compute-dtype", "bf16", "--no-save", "--data", data, *options.split()
        )
        speed, peak = run["train_tokens_per_s"], run["peak_bytes"]
        return {"train": speed, "train_peak_bytes": peak, "losses": run["losses"]}

    def seconds(self, run: Callable[[], object], warm: int, timed: int) -> float:
        import torch

        times = []
        for _ in range(warm + timed):
            began = time.perf_counter()
            run()
            if self.device == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        return statistics.median(times[warm:])

    def load(self, dtype: str) -> Any:
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=dtype)
        return model.to(self.device)

    def generate(self, compiled: bool) -> dict[str, Any]:
        import torch

        model, ids = self.load("bfloat16").eval(), torch.tensor([self.prompt], device=self.device)
        # transformers compiles the decoding step when the cache is static.
        cache = {"cache_implementation": "static"} if compiled else {}

        def took(count: int, warm: int) -> float:
            options = {"min_new_tokens": count, "max_new_tokens": count, **cache}
            return self.seconds(lambda: model.generate(ids, do_sample=False, **options), warm, 3)

        whole, first = took(self.new_tokens, 2), took(1, 1)
        return {"prefill": self.length / first, "decode": (self.new_tokens - 1) / (whole - first)}

    def train(self, compiled: bool) -> dict[str, Any]:
        import torch

        model = self.load("float32").train()
        optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
        rows = torch.tensor(json.loads((self.folder / "train.json").read_text()))
        batches, losses = iter(rows.to(self.device).view(STEPS, self.batch, -1)), []

        def loss_of(hidden: Any, targets: Any) -> Any:
            logits = model.lm_head(hidden).float()
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

        criterion = torch.compile(loss_of) if compiled else loss_of
        for layer in model.model.layers if compiled else []:
            layer.compile()

        def step() -> None:
            batch = next(batches)
            with torch.autocast(self.device, torch.bfloat16):
                hidden = model.model(batch[:, :-1], use_cache=False).last_hidden_state
                loss = criterion(hidden, batch[:, 1:])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

        speed = self.batch * self.length / self.seconds(step, 2, STEPS - 2)
        peak = torch.cuda.max_memory_allocated() if self.device == "cuda" else None
        return {"train": speed, "train_peak_bytes": peak, "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("who", choices=["model", "ours", "eager", "compiled"])
    parser.add_argument("--only", choices=["generate", "train"])
    parser.add_argument("--rehearse", action="store_true", help="tiny, with PyTorch on the CPU")
    args = parser.parse_args()
    tiny = Workload(args.folder, "cpu", 256, 1, 99, 1, 20, 9)
    workload = tiny if args.rehearse else Workload(args.folder)
    report = workload.write() if args.who == "model" else {}
    for part in ["generate", "train"]:
        if args.who == "model" or args.only not in (None, part):
            continue
        if args.who == "ours":
            report |= workload.generate_ours() if part == "generate" else workload.train_ours()
        else:
            theirs = workload.generate if part == "generate" else workload.train
            report |= theirs(args.who == "compiled")
    print(json.dumps(report))


if __name__ == "__main__":
    main()
