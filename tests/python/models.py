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


def batch(side, tokens=11):
    ids, mask = torch.randint(1, 96, (3, tokens)), torch.ones(3, tokens, dtype=torch.long)
    for row, padding in ((1, 2), (2, tokens - 1)) if side else ():
        mask[row, slice(padding) if side == "left" else slice(-padding, None)] = 0
    return ids * mask, mask


def check_prefill(model, wide, ids, mask, tolerance=0.02):
    got = model(ids.to(model.device), attention_mask=mask.to(model.device)).logits.cpu()
    assert_logits(got[mask == 1], wide(ids, attention_mask=mask).logits[mask == 1], tolerance)


def check_generate(model, wide, ids, mask, cache, steps=4, tolerance=0.02, **options):
    """Each step's logits against one uncached pass over the tokens that were chosen."""
    result = model.generate(
        ids.to(model.device), attention_mask=mask.to(model.device), max_new_tokens=steps,
        do_sample=False, cache_implementation=cache, output_logits=True,
        return_dict_in_generate=True, pad_token_id=0, **{"disable_compile": True} | options,
    )  # fmt: skip
    mask = torch.nn.functional.pad(mask, (0, steps - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    want = wide(result.sequences[:, :-1].cpu(), attention_mask=mask, position_ids=positions).logits
    assert_logits(torch.stack(result.logits, 1), want[:, -steps:], tolerance)
