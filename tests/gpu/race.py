"""Gathers what workload.py measures of each contestant, and sets it side by side."""

import json
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from job import Failure, together

HERE = Path(__file__).resolve().parent
# Each figure, with the least that ours is to be of eager PyTorch's.
SPEEDS = {"prefill": 1.2, "decode": 2.0, "train": 1.2}


@dataclass
class Race:
    rehearse: bool
    figures: dict[str, dict[str, Any]] = field(default_factory=dict)

    def call(self, *words: str, deadline: float) -> Any:
        command = [sys.executable, HERE / "workload.py", HERE / "llama", *words]
        command += ["--rehearse"] if self.rehearse else []
        return json.loads(together(command, [{}], deadline).splitlines()[-1])

    def prepare(self, deadline: float) -> str:
        if not (HERE / "llama/train.json").exists():
            self.call("model", deadline=deadline)
        return ""

    def run(self, who: str, part: str | None, deadline: float) -> str:
        self.prepare(deadline)
        report = self.call(who, *(["--only", part] if part else []), deadline=deadline)
        self.figures.setdefault(who, {}).update(report)
        ours, theirs = self.figures.get("ours", {}).get("losses"), report.get("losses")
        # Both compute in bf16, and only PyTorch keeps the residual stream in f32.
        if (
            ours
            and theirs
            and not all(math.isclose(*pair, abs_tol=0.05) for pair in zip(ours, theirs))
        ):
            raise Failure(f"our losses are {ours}, and PyTorch's {theirs}")
        return f"{who}: {json.dumps(report)}"

    def table(self) -> str:
        def row(name: str, key: str, unit: float, target: str) -> str:
            each = [self.figures.get(who, {}).get(key) for who in ("ours", "eager", "compiled")]
            cells = "".join(f"{value / unit:>11.1f}" if value else f"{'-':>11}" for value in each)
            ratio = f"{each[0] / each[1]:.2f}x" if each[0] and each[1] else "-"
            return f"{name:<20}{cells}{ratio:>10}  {target}"

        names = "".join(f"{name:>11}" for name in ("Shardwise", "eager", "compiled"))
        lines = [f"{'1B Llama in bf16':<20}{names}{'of eager':>10}  target"]
        lines += [row(f"{key}, tokens/s", key, 1, f"{at}x or more") for key, at in SPEEDS.items()]
        lines.append(row("train, peak GB", "train_peak_bytes", 1e9, "1x or less"))
        return "\n".join(lines) if self.figures else ""
