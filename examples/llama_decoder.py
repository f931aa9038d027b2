"""A small Llama decoder: 8 prompt tokens and 3 decode steps, on the device and the interpreter.

One model body (models/decoder.py) compiles to a prompt chunk and a decode step, which share weights
and KV cache on the device. Both must draw the same tokens as the interpreter, and each step's
logits must agree with the float64 decoder below, which shares no arithmetic with them.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import npuc as npu

CONFIG = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "intermediate_size": 2048,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
SEED = 1  # It gives four distinct tokens, each with a clear margin.
PROMPT = [1, 17, 250, 33, 900, 512, 64, 7]
NEW_TOKENS = 4
TOLERANCE = 0.02  # Relative L2, of each step's logits.


def float64_logits(tensor, ids):
    """The logits after each token. `tensor` gives a weight by its Hugging Face name."""
    size, count = CONFIG["head_dim"], len(ids)
    group = CONFIG["num_attention_heads"] // CONFIG["num_key_value_heads"]
    angles = np.outer(np.arange(count), CONFIG["rope_theta"] ** (-np.arange(0, size, 2) / size))

    def weight(name):
        return tensor(f"model.{name}.weight").astype(np.float64)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * weight(name)

    def heads(x, name):
        return (x @ weight(name).T).reshape(count, -1, size).swapaxes(0, 1)

    def rope(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = weight("embed_tokens")[ids]
    for layer in (f"layers.{number}" for number in range(CONFIG["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        scores = rope(q) @ rope(k).repeat(group, 0).swapaxes(1, 2) / np.sqrt(size)
        shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        mixed = shares / shares.sum(-1, keepdims=True) @ v.repeat(group, 0)
        x = x + mixed.swapaxes(0, 1).reshape(count, -1) @ weight(f"{layer}.self_attn.o_proj").T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ weight(f"{layer}.mlp.{part}_proj").T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{layer}.mlp.down_proj").T
    return norm(x, "norm") @ weight("embed_tokens").T


def load(seed=SEED, **options):
    """The model and its checkpoint. With a seed, a folder needs nothing but config.json."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        model = npu.models.load(folder, max_seq_len=256, prefill_chunk=256, seed=seed, **options)
        return model, npu.models.Checkpoint(folder, seed)


def run(model, checkpoint, prompt=PROMPT):
    """Prints each step, and says whether all agree."""
    tokens = model.generate(prompt, NEW_TOKENS)  # The device makes the greedy choice.
    interpreted = model.reference().generate(prompt, NEW_TOKENS)
    print(f"device      {tokens}\ninterpreter {interpreted}\n")

    expected = float64_logits(checkpoint.tensor, prompt + tokens[:-1])[len(prompt) - 1 :]
    agree = tokens == interpreted
    model.reset()
    print("step      token  margin   error  dispatches  DDR bytes")
    for step, (token, wanted) in enumerate(zip(tokens, expected, strict=True)):
        with npu.profile() as profile:
            logits = model.decode(tokens[step - 1]) if step else model.prefill(prompt)
        error = np.linalg.norm(logits - wanted) / np.linalg.norm(wanted)
        second, best = np.sort(logits)[-2:]
        print(
            f"{'decode' if step else 'prefill':<8}{token:>7}{best - second:>8.2f}{error:>8.2%}"
            f"{profile.dispatches:>12}{profile.ddr_bytes:>11,}"
        )
        agree = agree and error <= TOLERANCE
    return bool(agree)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=SEED, help="of the weights")
    parser.add_argument("--check", action="store_true", help="check every step of both versions")
    parser.add_argument("--target", choices=("npu1", "npu2"))
    parser.add_argument("--device", choices=("sim", "xrt"))
    agree = run(*load(**vars(parser.parse_args(argv))))
    print("\nPASS" if agree else "\nFAIL")
    return 0 if agree else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except npu.NpuError as error:
        sys.exit(f"error: {error}")
