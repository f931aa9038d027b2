"""Each family against transformers itself, on seeded weights and past its windows."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from variants import IDS, SEED, SMALL, drawn_tensors, write_config

import npuc as npu

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WINDOW = {"sliding_window": 5}
SWITCHED = {**WINDOW, "use_sliding_window": True}
GEMMA = {**WINDOW, "head_dim": 32, "query_pre_attn_scalar": 64}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 32}
QWEN_EXPERTS = {"model_type": "qwen3_moe", **EXPERTS, "num_experts": 4, "moe_intermediate_size": 40}
FACTORS = {"short_factor": [1, 1.5, 2, 3], "long_factor": [2, 4, 8, 9]}
PHI = {
    "model_type": "phi3",
    "partial_rotary_factor": 0.5,
    "rope_scaling": {"type": "longrope", **FACTORS},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
CASES = {
    "qwen3": {"model_type": "qwen3", "head_dim": 32, **SWITCHED, "max_window_layers": 1},
    "qwen3_moe": QWEN_EXPERTS,
    "qwen3_moe_normalised": {**QWEN_EXPERTS, "norm_topk_prob": True, **SWITCHED},
    "mixtral": {"model_type": "mixtral", **EXPERTS, "num_local_experts": 4, **WINDOW},
    "ministral": {"model_type": "ministral", "head_dim": 16, **WINDOW},
    "gemma2": {
        "model_type": "gemma2",
        **GEMMA,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 2.0,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        **GEMMA,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "phi3": {"model_type": "phi3", **WINDOW},
    "phi_short": {**PHI, "original_max_position_embeddings": 32},
    "phi_long": {**PHI, "original_max_position_embeddings": 8},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, **SWITCHED},
    "yarn": {"rope_scaling": YARN, "rope_theta": 100.0},
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def saved(folder, case):
    """A seeded checkpoint, and transformers' logits for it."""
    write_config(folder, **CASES[case], **TOKENS)
    save_file(drawn_tensors(folder), folder / "model.safetensors", {"format": "pt"})
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    with torch.no_grad():
        return model, model(torch.tensor([IDS])).logits[0].numpy()


def error_of(model, expected):
    """Relative L2 over all positions. transformers' own bf16 gives about 0.01."""
    return np.linalg.norm(model.prefill(IDS, all_logits=True) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("case", CASES)
def test_a_family_means_what_it_does_in_transformers(tmp_path, case):
    theirs, expected = saved(tmp_path, case)
    model = npu.models.load(tmp_path, max_seq_len=32)
    assert error_of(model.reference(), expected) < 0.02
    assert npu.models.Checkpoint(theirs.config.to_dict(), SEED).config == model.config


@pytest.mark.parametrize("case", ["gemma2"])
def test_a_family_on_the_device(tmp_path, case):
    expected = saved(tmp_path, case)[1]
    model = npu.models.load(tmp_path, max_seq_len=32)
    assert error_of(model, expected) < 0.02


def test_a_configuration_may_be_a_dict(tmp_path):
    models = [npu.models.load(each, seed=1) for each in (SMALL, write_config(tmp_path))]
    np.testing.assert_array_equal(*(model.reference().prefill(IDS) for model in models))
    with pytest.raises(npu.NpuError, match="give a seed"):
        npu.models.load(SMALL)
