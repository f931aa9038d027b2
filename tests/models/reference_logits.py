"""Holds a real model against logits that transformers computed; data/*.json say how.

The tests run a short case. For all of them: python tests/models/reference_logits.py smollm2-135m
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import npuc as npu

DATA = Path(__file__).parent / "data"
MEAN_ERROR = 0.2
# Above which margin the top token must agree, and the largest error of a logit. With experts,
# rounding can change the routing.
LIMITS = {"smollm2-135m": (0.25, 1.0), "granite-moe-1b": (0.75, 2.0)}


@dataclass
class Agreement:
    steps: int
    flips: int
    flipped_margin: float  # The reference's largest, among the steps whose top token differs.
    largest_error: float
    mean_error: float

    def holds(self, name: str) -> bool:
        margin, error = LIMITS[name]
        close = self.largest_error <= error and self.mean_error <= MEAN_ERROR
        return close and self.flipped_margin <= margin


def reference(name: str) -> dict[str, Any]:
    return dict(json.loads((DATA / f"{name}.json").read_text(encoding="utf-8")))


def forced(model: Any, case: dict[str, Any], steps: int, cuts: Sequence[int] = ()) -> np.ndarray:
    """The logits of each step, when the model is fed the reference's tokens."""
    model.reset()
    pieces = [piece for piece in np.split(case["prompt_ids"], cuts) if len(piece)]
    rows = [model.prefill(piece) for piece in pieces][-1:]
    return np.stack(rows + [model.decode(token) for token in case["greedy_ids"][:-1][: steps - 1]])


def compare(logits: np.ndarray, case: dict[str, Any]) -> Agreement:
    ids, expected = (np.array(case[key][: len(logits)]) for key in ("top5_ids", "top5_logits"))
    errors = np.abs(np.take_along_axis(logits, ids, axis=1) - expected)
    margins = (expected[:, 0] - expected[:, 1])[logits.argmax(axis=1) != ids[:, 0]]
    figures = margins.max(initial=0), errors.max(), errors.mean()
    return Agreement(len(logits), len(margins), *map(float, figures))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(LIMITS))
    parser.add_argument("--steps", type=int, default=32, help="of each case")
    parser.add_argument("--pieces", action="store_true", help="give prompts in pieces, chunks of 8")
    parser.add_argument("--target", default="npu2")
    options = parser.parse_args()
    data, passed = reference(options.name), True
    chunk = 8 if options.pieces else 256
    model = npu.models.load(data["model"], prefill_chunk=chunk, target=options.target)
    for case in data["cases"]:
        found = compare(forced(model, case, options.steps, (3, 14) * options.pieces), case)
        passed &= found.holds(options.name)
        verdict = "ok" if found.holds(options.name) else "FAILED"
        print(f"{verdict:<7}{case['name']:<10}", found, flush=True)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
