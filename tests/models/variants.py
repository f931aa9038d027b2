"""Small seeded models that hold each variant of the decoder against transformers.

Running this file writes data/variants.json anew. That needs torch and transformers; the tests
do not.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import npuc as npu

REFERENCE = Path(__file__).parent / "data" / "variants.json"
SEED = 4  # No two experts are so close that rounding would change the routing.
IDS = [(7 + 29 * i + i * i) % 70 for i in range(24)]
POSITIONS = [0, 9, 21, 22, 23]  # Whose logits are kept.

SMALL = {
    "model_type": "llama",
    "vocab_size": 70,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "max_position_embeddings": 64,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MULTIPLIERS = {
    "attention_multiplier": 0.125,
    "embedding_multiplier": 5.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 3.0,
}
VARIANTS: dict[str, dict[str, Any]] = {
    "outer_trained_length": {"rope_scaling": LLAMA3, "original_max_position_embeddings": 4},
    "mistral_layer_types": {
        "model_type": "mistral",
        "head_dim": 16,
        "sliding_window": 3,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen2_late_window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 2,
        "max_window_layers": 1,
    },
    "untied": {},
    "tied": {"tie_word_embeddings": True},
    "no_groups": {"num_key_value_heads": 4},
    "one_kv_head": {"num_key_value_heads": 1},
    "wide_heads": {"head_dim": 32},
    "large_eps": {"rms_norm_eps": 0.01},
    "rope_base": {"rope_theta": 50.0},
    "linear_rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama3_rope": {"rope_scaling": LLAMA3},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "granite": {"model_type": "granite", **MULTIPLIERS},
    "experts": {
        "model_type": "granitemoe",
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "tie_word_embeddings": True,
        **MULTIPLIERS,
    },
}


def write_config(folder: Path, **changes: Any) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SMALL | changes))
    return folder


def drawn_tensors(folder: Path) -> dict[str, np.ndarray]:
    checkpoint = npu.models.Checkpoint(folder, SEED)
    return {name: checkpoint.tensor(name) for name in checkpoint.shapes}


def write_large_key_bias(folder: Path) -> Path:
    """A Qwen2 with a bias of 150 in the channel of each half of each key that RoPE turns least."""
    tensors = drawn_tensors(write_config(folder, model_type="qwen2", rope_theta=1e6))
    tensors["model.layers.0.self_attn.k_proj.bias"][7::8] = 150
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def expected_logits(variant: str) -> np.ndarray:
    return np.array(json.loads(REFERENCE.read_text())["logits"][variant])


def relative_error(logits: np.ndarray, expected: np.ndarray) -> float:
    """Of the worst row."""
    errors = np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.max(errors))


def main() -> None:
    import torch
    import transformers

    lines = []
    for variant, changes in [*VARIANTS.items(), ("large_key_bias", {})]:
        with tempfile.TemporaryDirectory() as name:
            folder = write_config(Path(name), **changes)
            if variant == "large_key_bias":
                write_large_key_bias(folder)
            else:
                save_file(drawn_tensors(folder), folder / "model.safetensors", {"format": "pt"})
            model, loading = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
            )
            assert not any(loading.values()), loading
            with torch.no_grad():
                logits = model(torch.tensor([IDS])).logits[0, POSITIONS].double().numpy()
        lines.append(f'  "{variant}": {json.dumps(logits.round(4).tolist())}')
    method = f"transformers {transformers.__version__}, torch {torch.__version__}, float32"
    logits = ",\n".join(lines)
    REFERENCE.write_text(f'{{\n "method": "{method}",\n "logits": {{\n{logits}\n }}\n}}\n')


if __name__ == "__main__":
    main()
