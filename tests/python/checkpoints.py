"""Writing a model as a quantised checkpoint, beside the same model with decoded weights."""

import json
import re

import pytest
import torch

import architectures
import packing
from models import assert_logits, transformers

safetensors = pytest.importorskip("safetensors.torch")

PROJECTIONS = r"(_proj\w*|\.w\d|put_linear)(\.weight)?$"
# Sizes at which these have every kind of layer.
CHANGES = {
    "deepseek_v3": {"head_dim": 8},
    "gemma4_text": {
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 4,
        "moe_intermediate_size": 64, "hidden_size_per_layer_input": 16,
    },
    "nemotron_h": {
        "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 1,
        "chunk_size": 4, "moe_shared_expert_intermediate_size": 64,
    },
    "qwen3_5_moe_text": {
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}  # fmt: skip


def tiny(name):
    model = architectures.build(name, **CHANGES.get(name, {})).half()
    for part, bias in model.named_parameters():
        if part.endswith("bias") and "proj" in part:
            bias.normal_(0, 0.2)
    return model


def read(folder):
    files = folder.glob("*.safetensors")
    return {name: x.clone() for file in files for name, x in safetensors.load_file(file).items()}


def write(folder, tensors, config=None, settings=None):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").unlink(missing_ok=True)
    tensors = {name: x.contiguous().clone() for name, x in tensors.items()}
    safetensors.save_file(tensors, folder / "model.safetensors")
    if config is not None:
        config.save_pretrained(folder)
    if settings is not None:
        stated = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(stated | {"quantization_config": settings}))


def dense_model(kind, config, tensors, folder):
    """transformers' own reading of dense tensors, in fp32 and with its own attention."""
    write(folder, tensors, config)
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager",
        output_loading_info=True,
    )  # fmt: skip
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.requires_grad_(False)


def export(model, folder, kind, pattern=PROJECTIONS, stacks=None, **options):
    """Writes random layers of `kind`, and returns the model with their values.

    Stacked experts become a layer each, or with `stacks`, stay whole in that dialect.
    """
    model.save_pretrained(folder)
    stored = read(folder)
    decoded = {name: x.float() for name, x in stored.items()}
    is_gpt_oss = model.config.model_type == "gpt_oss"
    is_turned = is_gpt_oss or model.config.model_type == "llama4_text"

    def fill(prefix, kind, weight):
        parts, values = packing.random_layer(
            kind, weight.shape, weight.shape[-1] ** -0.5, **options
        )
        stored.update({prefix + part: x for part, x in parts.items()})
        weight.copy_(values)

    for name, weight in decoded.items():
        if weight.dim() < 2 or name.endswith("bias") or not re.search(pattern, name):
            continue
        del stored[name]
        weight = weight.mT if weight.dim() == 3 and is_turned else weight
        if name.endswith(".weight"):
            fill(name.removesuffix("weight"), kind, weight)
        elif stacks:
            fill(name, stacks, weight)
        else:
            owner, _, word = name.rpartition(".")
            half, bias = weight.shape[1] // 2, stored.pop(f"{name}_bias", None)
            rows = {word: slice(None)}
            if word == "gate_up_proj" and is_gpt_oss:
                rows = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
            elif word == "gate_up_proj":
                rows = {"gate_proj": slice(half), "up_proj": slice(half, None)}
            for word, own in rows.items():
                for expert in range(len(weight)):
                    fill(f"{owner}.{expert}.{word}.", kind, weight[expert, own])
                    if bias is not None:
                        stored[f"{owner}.{expert}.{word}.bias"] = bias[expert, own]
    layout = {key: options[key] for key in ("group", "symmetric") if key in options}
    write(folder, stored, settings=packing.settings(kind, **layout))
    return dense_model(type(model), model.config, decoded, folder / "decoded")


def load(folder, kind=transformers.AutoModelForCausalLM, **options):
    if "device_map" in options:
        pytest.importorskip("accelerate")
    options = {"attn_implementation": "tilefish", "output_loading_info": True} | options
    model, report = kind.from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model


def check(model, wide, tolerance=0.02):
    ids = torch.randint(2, wide.config.get_text_config().vocab_size - 8, (2, 9))
    assert_logits(model(ids.to(model.device)).logits, wide(ids).logits, tolerance)


def assert_same_state(got, want):
    got, want = got.state_dict(), want.state_dict()
    assert got.keys() == want.keys()
    for name, x in got.items():
        assert x.dtype == want[name].dtype, name
        assert x.float().cpu().equal(want[name].float().cpu()), name
