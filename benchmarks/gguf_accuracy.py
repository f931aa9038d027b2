"""GGUF files on the simulator, against transformers in f32 on the same weights, and llama.cpp.

Give it files of the Llama architecture. `llama-perplexity` has to be on PATH. The text is the start
of Python's own documentation of its language.
"""

import argparse
import struct
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import npuc as npu
from npuc.models.gguf_checkpoint import GgufCheckpoint

POSITIONS, DECODED, MARGIN = 200, 8, 0.5
CONTEXT = 2 * POSITIONS + 2  # llama-perplexity keeps the second half's, but for the last.


def by_llama_cpp(path):
    """Tokens, and the log-probabilities after each of the last positions but one."""
    with tempfile.TemporaryDirectory() as folder:
        text, saved = Path(folder, "text"), Path(folder, "logits")
        text.write_text(topics["class"] + topics["function"] + topics["import"], encoding="utf-8")
        flags = ["-c", str(CONTEXT), "-b", str(CONTEXT), "--chunks", "1", "-t", "1"]
        command = ["llama-perplexity", "-m", path, "-f", text, "--save-all-logits", saved, *flags]
        subprocess.run(command, check=True, capture_output=True)
        data = saved.read_bytes()
    length, vocabulary, _ = struct.unpack_from("<3i", data, 8)
    rows = np.frombuffer(data, np.uint16, offset=20 + 4 * length).reshape(POSITIONS, -1)
    scale, least = rows[:, :4].copy().view(np.float32).T[..., None]
    return np.frombuffer(data, np.int32, length, 20)[:-1], rows[
        :, 4 : 4 + vocabulary
    ] * scale + least


def in_f32(path, ids):
    checkpoint = GgufCheckpoint(path)
    own = checkpoint.config
    config = transformers.LlamaConfig(
        vocab_size=own.vocabulary,
        hidden_size=own.hidden,
        intermediate_size=own.mlp,
        num_hidden_layers=own.layers,
        num_attention_heads=own.heads,
        num_key_value_heads=own.kv_heads,
        rms_norm_eps=own.eps,
        rope_theta=own.rope.base,
        tie_word_embeddings=own.tied,
    )
    model, names = (
        transformers.LlamaForCausalLM(config),
        {
            "attn_norm": "input_layernorm",
            "ffn_norm": "post_attention_layernorm",
            "attn_output": "self_attn.o_proj",
            **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
            **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
        },
    )
    with torch.no_grad():
        for name in checkpoint.shapes:
            theirs = ".".join(names.get(part, part) for part in name.split("."))
            model.get_parameter(theirs).copy_(torch.tensor(checkpoint.tensor(name)))
        return model(torch.tensor(ids[None], dtype=torch.long)).logits[0, -POSITIONS:].numpy()


def by_npuc(path, ids):
    model = npu.models.load(path, max_seq_len=CONTEXT, device="sim")
    model.prefill(ids[:-POSITIONS])
    rows = [*model.prefill(ids[-POSITIONS:-DECODED], all_logits=True), model.decode(ids[-DECODED])]
    with npu.profile() as steps:
        rows += map(model.decode, ids[1 - DECODED :])
    return np.array(rows), steps


def logs_of(logits):
    return torch.tensor(logits, dtype=torch.float64).log_softmax(-1).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    torch.set_num_threads(1)
    print("| File | KL from f32 | llama.cpp's | Other top token | Dispatches, loads a token |")
    for path in parser.parse_args().files:
        ids, theirs = by_llama_cpp(path)
        (own, steps), exact = by_npuc(path, ids), logs_of(in_f32(path, ids))
        kl = (np.sum(np.exp(exact) * (exact - logs_of(x)), -1).mean() for x in (own, theirs))
        clear = np.diff(np.sort(theirs)[:, -2:])[:, 0] > MARGIN
        other = f"{np.sum((own.argmax(-1) != theirs.argmax(-1))[clear])} of {clear.sum()}"
        counts = f"{steps.dispatches / (DECODED - 1):g}, {steps.configurations}"
        print(
            f"| {path.stem} | {' | '.join(f'{x:.4f}' for x in kl)} | {other} | {counts} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
