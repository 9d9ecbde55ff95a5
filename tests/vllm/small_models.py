"""Tiny random checkpoints in each dialect, each with a 16-bit twin that holds the same values."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

import packing

VOCABULARY = 256
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.08,
    "tie_word_embeddings": False, "max_position_embeddings": 512,
}  # fmt: skip
# Every expert is chosen, with its own weight, so rounding cannot flip a choice.
ROUTED = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "gemma2": {
        "sliding_window": 24, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {"num_experts": 4, "mlp_only_layers": [0], **ROUTED},
    "gpt_oss": {
        "num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 24,
        "intermediate_size": 96, "head_dim": 64, "max_position_embeddings": 131072,
    },
    "deepseek_v3": {
        "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
        "q_lora_rank": 64, "num_key_value_heads": 4, "head_dim": 64, "qk_nope_head_dim": 128,
        "v_head_dim": 128, "routed_scaling_factor": 1.5, "topk_method": "noaux_tc",
        "scoring_func": "sigmoid", "num_nextn_predict_layers": 0, **ROUTED,
    },
    "llama4_text": {
        "num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size_mlp": 128,
        "attention_chunk_size": 32, "no_rope_layers": [1, 0],
    },
    "bloom": {"tie_word_embeddings": True},
}  # fmt: skip


def _dense(architecture, folder):
    config = transformers.AutoConfig.for_model(architecture, **SIZES | MODELS[architecture])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, x in model.named_parameters():
        if name.endswith(("bias", "sinks")):
            x.data.normal_(0, 2 if name.endswith("sinks") else 0.2)
    model.save_pretrained(folder)
    return {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}


def _settings(kind, layers, options):
    config = packing.settings(kind.removesuffix("-mixed"), **options)
    if kind == "modelopt-mixed":
        listed = {name: {"quant_algo": "NVFP4", "group_size": 16} for name in layers}
        return config | {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    if kind == "gptq":
        return config | {"modules_in_block_to_quantize": ["_proj", "mlp.experts"]}
    if kind == "compressed-nvfp4":
        group = config["config_groups"]["0"]
        group["input_activations"] = group["weights"] | {"dynamic": "local"}
    stacks = {name for name in layers if name.endswith("experts")}
    routers = [name.replace("experts", router) for name in stacks for router in ("gate", "router")]
    return config | {"ignore": ["lm_head", *routers]}


def _unstacked(kind, name, weights):
    """Llama 4's experts as a layer each. Their values replace `weights`."""
    prefix, _, stack = name.rpartition(".")
    projections = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
    stored = {}
    for i, expert in enumerate(weights):
        for projection, weight in zip(projections, expert.chunk(len(projections)), strict=True):
            parts, weight[:] = packing.random_layer(kind, weight.shape, weight.shape[1] ** -0.5)
            stored |= {f"{prefix}.{i}.{projection}.{part}": x for part, x in parts.items()}
    return stored


def _quantize(kind, dense, options):
    """Replaces projections in `dense` by random 4-bit values. Returns the stored tensors."""
    stored, layers = dict(dense), []
    for name, weight in list(dense.items()):
        if kind == "gpt-oss" and name.endswith(("gate_up_proj", "down_proj")):
            size = 4 if "gate" in name else 0.1  # so that the clamp bites
            parts, values = packing.random_layer(
                kind, weight.mT.shape, size / len(weight[0]) ** 0.5
            )
            prefix, dense[name] = name, values.mT.float().contiguous()
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            del stored[name]
            stored |= _unstacked(kind, name, weight.mT)
            layers.append(name.rpartition(".")[0])
            continue
        elif kind != "gpt-oss" and re.search(r"_proj(_with_mqa)?\.weight$", name):
            if kind == "modelopt-mixed" and "o_proj" in name:
                continue
            parts, values = packing.random_layer(
                kind.removesuffix("-mixed"), weight.shape, weight.shape[1] ** -0.5, **options
            )
            prefix, dense[name] = name.removesuffix("weight"), values.float()
            if kind.startswith("modelopt"):
                parts["input_scale"] = torch.tensor(1.0)
            elif kind == "compressed-nvfp4":
                parts["input_global_scale"] = torch.ones(1)
        else:
            continue
        del stored[name]
        stored |= {prefix + part: x for part, x in parts.items()}
        layers.append(re.sub(r"(?<=experts)\..*", "", prefix.rstrip(".")))
    return stored, layers


def write(folder, architecture, kind=None, **options):
    """Returns the checkpoint for vLLM, and its twin for transformers."""
    torch.manual_seed(0)
    twin, served = folder / "twin", folder / "served"
    dense = _dense(architecture, twin)
    if kind is None:
        return twin, twin
    stored, layers = _quantize(kind, dense, options)
    served.mkdir()
    config = json.loads((twin / "config.json").read_text())
    config["quantization_config"] = _settings(kind, layers, options)
    (served / "config.json").write_text(json.dumps(config))
    save_file(stored, served / "model.safetensors", {"format": "pt"})
    save_file(dense, twin / "model.safetensors", {"format": "pt"})
    return served, twin
