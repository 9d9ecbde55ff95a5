"""Small random transformers models, and comparing their logits with a wider copy's."""

import copy

import pytest
import torch

from reference import assert_within

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.1,  # wide enough for attention to be far from uniform
}
ROUTING = {"num_local_experts": 4, "num_experts_per_tok": 4}  # rounding cannot change this choice
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 32},
    "gpt_oss": {"sliding_window": 5, "experts_implementation": "eager", **ROUTING},
    "mixtral": {"experts_implementation": "eager", **ROUTING},
}


def small_model(family, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(1)
    return model.eval().requires_grad_(False)


def eager_copy(model):
    """The same weights in fp32 on the CPU, with transformers' own attention."""
    wide = copy.deepcopy(model).to("cpu", torch.float32)
    wide.set_attn_implementation("eager")
    return wide


def assert_logits(got, want, tolerance=0.02):
    """Each log-probability lies within `tolerance` times the spread of its row."""
    got, want = got.float().cpu().log_softmax(-1), want.log_softmax(-1)
    assert_within(got, want, tolerance * want.std(-1, keepdim=True))
