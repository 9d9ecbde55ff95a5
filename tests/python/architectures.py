"""Any architecture of transformers, shrunk to a size that runs in a moment, and inputs for it."""

import copy
import importlib
import inspect

import torch

from models import transformers

# Each size, under the names that configurations have for it.
_SIZES = {
    128: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size",
    96: "intermediate_size ffn_dim d_ff n_inner d_inner encoder_ffn_dim decoder_ffn_dim dff "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "shared_intermediate_size expert_ffn_hidden_size dense_intermediate_size",
    64: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size hidden_dim image_size "
    "word_embed_proj_dim",
    16: "head_dim d_kv d_head global_head_dim v_head_dim kv_lora_rank q_lora_rank index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_d_state attention_window",
    6: "sliding_window",
    4: "num_hidden_layers n_layer n_layers num_layers depth num_attention_heads n_head n_heads "
    "num_heads attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts index_topk "
    # Every token goes to every expert, so that rounding cannot change the choice.
    "num_experts_per_tok moe_k moe_topk top_k_experts",
    2: "encoder_layers decoder_layers num_encoder_layers num_decoder_layers index_n_heads",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# For models whose rotary sections are fixed, and need a head dim of 128.
WIDE_SIZES = {name: {64: 256, 16: 128, 4: 2}.get(size, size) for name, size in SIZES.items()}
WIDE_SIZES["image_size"] = SIZES["image_size"]
# These need a value even where their default is None.
_REQUIRED = "head_dim num_key_value_heads vocab_size n_routed_experts num_experts_per_tok"
# What it takes for a few layers to include attention, or for the sizes to agree.
CHANGES = {
    "axk2": {"index_topk": 16},  # rounding changes its choice of keys
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["attention"] * 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen3_moe": {"num_experts": 4},  # it states them under another name
}
TOKENS = 12


def _shrunk(config, sizes, changes):
    stated, settings = config.to_dict(), {}
    for name in inspect.signature(type(config)).parameters:
        value = stated.get(name)
        if name in config.sub_configs and value is not None:
            settings[name] = _shrunk(getattr(config, name), sizes, {}).to_dict()
        elif name == "conv_dim":
            settings[name] = [16] * len(value)
        elif name in sizes and (
            type(value) is int or (value is None and name in _REQUIRED.split())
        ):
            settings[name] = sizes[name]
    return type(config)(**settings | changes)


def _class_of(config):
    """The language model, or else the base model, or else the part that takes this `config`."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM.from_config
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.AutoModel.from_config
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    return getattr(module, type(config).__name__.replace("Config", "Model"))._from_config


def build(name, attention="eager", sizes=SIZES, **changes):
    """A model in fp32, with the same weights each time."""
    config = transformers.AutoConfig.for_model(name)
    config = _shrunk(config, sizes, CHANGES.get(name, {}) | changes)
    make = _class_of(config)
    with torch.device("meta"):
        outline = make(copy.deepcopy(config), attn_implementation=attention)
    if sum(x.numel() for x in (*outline.parameters(), *outline.buffers())) > 30e6:
        raise MemoryError(f"{name} does not shrink")
    torch.manual_seed(0)
    model = make(config, attn_implementation=attention, dtype=torch.float32)
    for weight in model.eval().requires_grad_(False).parameters():
        if weight.dim() > 1 and weight.is_floating_point():
            # Wide enough for attention to be far from uniform, and exact in fp16.
            weight.copy_((torch.randn_like(weight) * weight[0].numel() ** -0.5).half())
    return model


def run(model, padded):
    """The model's first result, at the tokens that are not padding."""
    torch.manual_seed(1)
    ids, mask = torch.randint(5, 90, (2, TOKENS)), torch.ones(2, TOKENS, dtype=torch.long)
    mask[1, -4:] = 0 if padded else 1
    inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids}
    if model.main_input_name == "pixel_values" or hasattr(model, "logit_scale"):
        inputs["pixel_values"] = torch.randn(2, 3, 64, 64).half().to(model.dtype)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(2, TOKENS * 320).half().to(model.dtype)
        inputs["attention_mask"] = mask.repeat_interleave(320, 1)
    taken = inspect.signature(model.forward).parameters
    result = model(**{name: x for name, x in inputs.items() if name in taken})[0].float()
    return result[mask == 1] if result.shape[:2] == mask.shape else result
