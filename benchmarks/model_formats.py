"""How far each format moves SmolLM2's predictions from those of bf16, on the simulator.

The texts are the prompts and continuations of tests/models/data/smollm2-135m.json, and every
position counts.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np

import npuc as npu
from npuc.dialect.dtypes import Array

TEXTS = Path(__file__).parents[1] / "tests" / "models" / "data" / "smollm2-135m.json"
FORMATS = [("bf16", "int8"), ("q8_0", "bf16"), ("bfloat8_b", "bf16"), ("q4_0", "bf16")]
FAST = ("bf16", "q8_0", "q4_0")


def log_probabilities(name: str, texts: list[list[int]], weights: str, **settings: str) -> Array:
    model, rows = npu.models.load(name, weights, max_seq_len=64, **settings), []
    for ids in texts:
        model.reset()
        rows.append(model.prefill(ids, all_logits=True))
    logits = np.concatenate(rows).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))


def main() -> None:
    data = json.loads(TEXTS.read_text(encoding="utf-8"))
    texts = [case["prompt_ids"] + case["greedy_ids"] for case in data["cases"]]
    of = partial(log_probabilities, data["model"], texts)
    exact = {"bf16": of("bf16")}

    def show(weights: str, setting: str, found: Array, against: Array) -> None:
        same = np.mean(found.argmax(axis=1) == against.argmax(axis=1))
        divergence = np.mean(np.sum(np.exp(against) * (against - found), axis=1))
        print(f"{weights:<11}{setting:<10}{same:>14.1%}{divergence:>15.4f}", flush=True)

    print(f"{data['model']} against bf16, at {len(exact['bf16'])} positions (measured)")
    print(f"{'weights':<11}{'KV cache':<10}{'same top token':>14}{'mean KL, nats':>15}")
    for weights, kv_cache in FORMATS:
        found = of(weights, kv_cache=kv_cache)
        exact.setdefault(weights, found)
        show(weights, kv_cache, found, exact["bf16"])
    print("against the same weights with exact products")
    for weights in FAST:
        show(weights, "fast", of(weights, precision="fast"), exact[weights])


if __name__ == "__main__":
    main()
