"""Layers of 4-bit experts. vLLM routes the tokens, runs shared experts and sums over ranks."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

import tilefish
from tilefish import Quantized
from tilefish.nn import Experts

from ._storage import GPT_OSS, Storage, taken_tensors

_ACTIVATIONS: dict[str, Any] = {
    "silu": "silu",
    "gelu_tanh": "gelu_tanh",
    "relu2_no_mul": "relu_squared",
    "swigluoai": tilefish.ClampedSiLU(),
}


def refusal(layer: Any, storage: Storage) -> str | None:
    config, activation = layer.moe_config, layer.activation.value
    parallel, is_gpt_oss = config.moe_parallel_config, storage.dialect is GPT_OSS
    numbers = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if activation not in _ACTIVATIONS or any(x is not None for x in numbers):
        return f"the activation {activation}" + " with a clamp" * (activation in _ACTIVATIONS)
    if (activation == "swigluoai") != is_gpt_oss:
        return f"{activation} in {storage.dialect.name}"
    if parallel.dp_size > 1 or parallel.pcp_size > 1 or config.is_sequence_parallel:
        return "data, context or sequence parallelism"
    if parallel.enable_eplb or (parallel.use_ep and layer.expert_placement_strategy != "linear"):
        return "experts that move or are dealt round robin"
    if config.qat_activation_key is not None:
        return "quantised activations"
    sizes = [config.hidden_dim] + [config.intermediate_size_per_partition] * (not is_gpt_oss)
    for k in sizes:
        if k % storage.k_step:
            return f"K = {k} is no multiple of {storage.k_step}"
    return None


class TilefishExpertsMethod(FusedMoEMethodBase):
    """Loads gate and up into `w13_*` and down into `w2_*`, and leaves `layer.tilefish`."""

    def __init__(self, moe: Any, storage: Storage, precision: Literal["exact", "fp8"]) -> None:
        super().__init__(moe)
        self.storage, self.precision = storage, precision
        if storage.dialect is GPT_OSS:
            self.weight_dtype = "gpt_oss_mxfp4"  # which its loader asks for

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        """gpt-oss's loader deals out whole blocks, and leaves the last rank's rest as zeros."""
        step = self.storage.k_step
        return hidden_size, -(-intermediate_size_per_partition // step) * step

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        storage, inner = self.storage, intermediate_size_per_partition
        self.dtype, self.inner, self.hidden = params_dtype, inner, hidden_size
        layer.num_experts = num_experts

        def add(name: str, x: Tensor, **attributes: Any) -> None:
            layer.register_parameter(name, parameter := nn.Parameter(x, requires_grad=False))
            set_weight_attrs(parameter, extra | attributes)

        shards = 2 if self.moe.is_act_and_mul else 1
        for prefix, rows, k, scales in (
            ("w13_", shards * inner, hidden_size, (num_experts, shards)),
            ("w2_", hidden_size, inner, (num_experts,)),
        ):
            for part in storage.parts(params_dtype):
                cut = "channel" if part.columns is None else "group"
                x = part.zeros(rows, k, (num_experts,))
                add(prefix + part.name, x, quant_method=cut, is_transposed=part.transposed)
            for name in filter(None, (storage.global_scale, *storage.unused)):
                shape = (num_experts, 2) if name == "weight_shape" else scales
                x = torch.full(shape, torch.nan, dtype=torch.float32)
                add(prefix + name, x, quant_method="tensor", dummy_weight_value=1.0)
            if self.moe.has_bias:
                add(prefix + "bias", torch.zeros(num_experts, rows, dtype=params_dtype))

    def _projections(
        self, layer: Any, prefix: str, cuts: list[slice]
    ) -> list[tuple[Quantized, Tensor | None]]:
        names = [name for name in layer._parameters if name.startswith(prefix)]
        tensors = taken_tensors(layer, [name.removeprefix(prefix) for name in names], prefix)
        name, bias, found = self.storage.global_scale, tensors.get("bias"), []
        for i, rows in enumerate(cuts):
            own = tensors | {name: tensors[name].view(-1, len(cuts))[:, i]} if name else tensors
            matrix = self.storage.matrix(own, f"{layer.layer_name}.{prefix}", self.dtype, rows)
            found.append((matrix, None if bias is None else bias[:, rows].contiguous()))
        return found

    def process_weights_after_loading(self, layer: Any) -> None:
        inner, gated = self.inner, self.moe.is_act_and_mul
        cuts = [slice(0, inner), slice(inner, 2 * inner)][: 1 + gated]
        if self.storage.dialect is GPT_OSS:  # whose gate and up rows alternate
            cuts = [slice(0, 2 * inner, 2), slice(1, 2 * inner, 2)]
        *gates, (up, up_bias) = self._projections(layer, "w13_", cuts)
        gate, gate_bias = gates[0] if gated else (None, None)
        ((down, down_bias),) = self._projections(layer, "w2_", [slice(0, self.hidden)])
        places = layer.expert_map  # of all experts among this rank's, which are a run of them
        layer.tilefish = Experts(
            gate, up, down, _ACTIVATIONS[layer.activation.value], gate_bias=gate_bias,
            up_bias=up_bias, down_bias=down_bias, weights_first=layer.apply_router_weight_on_input,
            first_expert=0 if places is None else places.tolist().index(0),
            total_experts=layer.global_num_experts, precision=self.precision,
        )  # fmt: skip

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object = None,
        shared_experts_input: object = None,
    ) -> Tensor:
        out: Tensor = layer.tilefish(x, topk_ids, topk_weights)
        return out


class TilefishModelOptExpertsMethod(TilefishExpertsMethod):
    """vLLM's loader reads ModelOpt's scales only for a class with that word in its name."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return True
