"""Which dialect a layer is in, by what vLLM's config classes have made of the checkpoint's.

Each reader returns a layer's storage, or the reason to leave it, or None if it is not 4-bit.
"""

from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped, kNvfp4Static

from tilefish import dialects

from ._storage import GPT_OSS, Storage

Found = Storage | str | None
# The config, the layer, its name, and vLLM's own choice of method.
Reader = Callable[[Any, Any, str, Callable[[], Any]], Found]

_MODELOPT = Storage(dialects.MODELOPT, unused=("input_scale",))


def _group_size(size: int | None) -> int | None:
    return size if size and size > 0 else None


def _modelopt(config: Any, layer: Any, prefix: str, stock: Callable[[], Any]) -> Found:
    if not isinstance(layer, RoutedExperts):
        method = stock()  # which picks no kernel yet
        if type(method) is not modelopt.ModelOptLinearMethod or method.spec.weight != kNvfp4Static:
            return None
        size = method.ctx.group_size
    elif config.is_layer_excluded(prefix):
        return None
    else:
        if isinstance(config, modelopt.ModelOptMixedPrecisionConfig):
            if config._resolve_quant_algo(prefix) not in dialects.MODELOPT.schemes:
                return None
            encoding = config._resolve_layer_field(prefix, "weight_scale_encoding")
            config = config.nvfp4_config
        else:
            encoding = config.weight_scale_encoding
        if encoding:
            return f"scales encoded as {encoding}"
        size = config.group_size
    return _MODELOPT if size == 16 else f"NVFP4 blocks of {size}"


def _compressed(config: Any, layer: Any, prefix: str, stock: Callable[[], Any]) -> Found:
    names = [prefix]
    if isinstance(layer, RoutedExperts):
        config._add_fused_moe_to_target_scheme_map()
        parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        names = [f"{prefix}.0.{part}" for part in parts if part]
    scheme, *others = (config.get_scheme_dict(layer, name) for name in names)
    if not scheme or any(other != scheme for other in others):
        return None
    weights, inputs = scheme.get("weights"), scheme.get("input_activations")
    if weights is None or weights.num_bits != 4:
        return None
    if config.transform_config:
        return "rotated weights"
    if scheme.get("output_activations") or (inputs and inputs.num_bits != 4):
        return "quantised activations"
    group = {"weights": weights.model_dump(mode="json")}
    settings = {"format": scheme["format"], "config_groups": {prefix: group}}
    (dialect,) = dialects.dialects_of({"quant_method": "compressed-tensors", **settings})
    if dialect.format != "int4":
        scaled = inputs is not None and dialect.format == "nvfp4"
        storage = Storage(dialect, unused=("input_global_scale",) if scaled else ())
        return (
            storage if weights.group_size == storage.k_step else f"blocks of {weights.group_size}"
        )
    if group["weights"].get("actorder") in ("group", "dynamic"):
        return "activation order"
    size = _group_size(weights.group_size)
    return Storage(dialect, size, not weights.symmetric, ("weight_shape",))


def _gptq(config: Any, layer: Any, prefix: str, stock: Callable[[], Any]) -> Found:
    listed = config.modules_in_block_to_quantize
    if isinstance(layer, RoutedExperts):
        quantized = gptq_utils.is_moe_layer_gptq_quantized(prefix, listed)
    else:
        quantized = gptq_utils.is_layer_gptq_quantized(
            prefix, listed, config.packed_modules_mapping
        )
    own = gptq_utils.get_dynamic_override(config, prefix)
    if not quantized or own is False:
        return None
    settings = {**config.full_config, **(own or {}), "quant_method": "gptq"}
    (dialect,) = dialects.dialects_of(settings)
    # vLLM has refused activation order, and drops g_idx.
    return Storage(dialect, dialect.group_size, not dialect.symmetric)


def _awq(config: Any, layer: Any, prefix: str, stock: Callable[[], Any]) -> Found:
    skipped, fused = config.modules_to_not_convert, config.packed_modules_mapping
    if is_layer_skipped(prefix, skipped, fused, match_mode="substring"):
        return None
    if not config.zero_point:
        return "AWQ without zero points"
    (dialect,) = dialects.dialects_of(config.full_config)
    return Storage(dialect, dialect.group_size, zero_points=True)


def _gpt_oss(config: Any, layer: Any, prefix: str, stock: Callable[[], Any]) -> Found:
    return Storage(GPT_OSS) if isinstance(layer, RoutedExperts) else None


READERS: dict[Any, Reader] = {
    modelopt.ModelOptNvFp4Config: _modelopt,
    modelopt.ModelOptMixedPrecisionConfig: _modelopt,
    compressed_tensors.CompressedTensorsConfig: _compressed,
    auto_gptq.AutoGPTQConfig: _gptq,
    auto_awq.AutoAWQConfig: _awq,
    mxfp4.GptOssMxfp4Config: _gpt_oss,
}
