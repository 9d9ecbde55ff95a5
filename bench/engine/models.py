"""The models' shapes, the requests, and seeded weights that are the same for every kernel."""

import random
import statistics
import zlib
from typing import Any

_COMMON = {"torch_dtype": "bfloat16", "hidden_act": "silu", "max_position_embeddings": 32768}
_LLAMA = _COMMON | {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
}  # fmt: skip
_QWEN = _COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 2048,
    "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
    "norm_topk_prob": True, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128,
    "num_key_value_heads": 4, "vocab_size": 151936, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
}  # fmt: skip
_TINY = {
    "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "vocab_size": 2048,
}  # fmt: skip
MODELS: dict[str, dict[str, Any]] = {
    "llama-3-8b": _LLAMA,
    "qwen3-30b-a3b": _QWEN,
    "tiny": _LLAMA | _TINY,
    "tiny-moe": _QWEN | _TINY | {"moe_intermediate_size": 32, "num_experts": 8},
}
CACHED_TOKENS = 61440


def config(model: str, weights: str) -> dict[str, Any]:
    dense = ["lm_head"]
    if "num_experts" in (sizes := MODELS[model]):
        dense += [f"model.layers.{i}.mlp.gate" for i in range(sizes["num_hidden_layers"])]
    schemes: dict[str, dict[str, Any]] = {
        "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    }
    if weights == "bf16":
        return sizes
    key = "ignore" if weights == "nvfp4" else "ignored_layers"
    return sizes | {"quantization_config": schemes[weights] | {key: dense}}


def cache_bytes(model: str, element_bytes: int) -> int:
    """Room for all of the chat's requests at once."""
    sizes = MODELS[model]
    heads = sizes["num_hidden_layers"] * sizes["num_key_value_heads"]
    dim = sizes.get("head_dim", sizes["hidden_size"] // sizes["num_attention_heads"])
    return int(CACHED_TOKENS * 2 * heads * dim * element_bytes)


def cases(model: str) -> dict[str, tuple[list[int], int]]:
    """The prompts' lengths, and the new tokens for each. Chat's lengths are log-normal."""
    if model.startswith("tiny"):
        return {"2x8": ([8, 8], 2)}
    spread = [statistics.NormalDist().inv_cdf((i + 0.5) / 32) for i in range(32)]
    chat = [round(600 * (16000 / 600) ** (z / spread[-1])) for z in spread]
    return {
        "1x128": ([128], 64),
        "16x512": ([512] * 16, 48),
        "64x256": ([256] * 64, 48),
        "chat": (random.Random(0).sample(chat, len(chat)), 128),
    }


def seed_weights(model: Any) -> None:
    """vLLM's own dummy weights are nearly zero, which flatters clocks and hides wrong answers."""
    import torch

    for name, parameter in model.named_parameters():
        x, generator = parameter.data, torch.Generator(parameter.device)
        generator.manual_seed(zlib.crc32(name.encode()))
        scaled = name.rpartition("_scale")[0]
        if x.dtype == torch.uint8:
            x.random_(0, 256, generator=generator)
        elif x.dtype == torch.float8_e4m3fn and name.endswith("weight"):
            x.copy_(torch.randn(x.shape, generator=generator, device=x.device) * 64)
        elif x.dtype == torch.float8_e4m3fn:
            x.copy_(torch.rand(x.shape, generator=generator, device=x.device) * 200 + 200)
        elif name.endswith("weight_scale_2"):
            x.fill_((2 * model.get_parameter(scaled).shape[-1]) ** -0.5 / 900)
        elif name.endswith("weight_scale"):
            x.fill_(model.get_parameter(scaled).shape[-1] ** -0.5 / 64)
        elif "norm" in name or name.endswith("input_scale"):
            x.fill_(1)
        elif x.dim() >= 2:
            x.normal_(0, 1 if "embed" in name else x.shape[-1] ** -0.5, generator=generator)
