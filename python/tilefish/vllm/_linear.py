"""4-bit linear layers, and gate and up as one gated product."""

from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor, nn
from vllm.model_executor import parameter as parameters
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)

import tilefish
from tilefish.nn import QuantizedLinear

from ._storage import Part, Storage, taken_tensors

# These pass gate_up_proj's result straight to act_fn. Others may scale it in between.
_PLAIN_MLPS = {
    "DeepseekV2MLP", "DeepseekV3MLP", "Gemma2MLP", "Gemma3MLP", "GemmaMLP", "LlamaMLP",
    "MistralMLP", "Qwen2MLP", "Qwen2MoeMLP", "Qwen3MLP", "Qwen3MoeMLP",
}  # fmt: skip


def refusal(layer: Any, storage: Storage) -> str | None:
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    if k % storage.k_step:
        return f"K = {k} is no multiple of {storage.k_step}"
    return None


def _parameter(part: Part, rows: int, k: int, loader: Any) -> Any:
    row_dim = int(part.transposed)
    packing = {"output_dim": row_dim, "packed_dim": row_dim, "packed_factor": part.rows}
    options = {"data": part.zeros(rows, k), "weight_loader": loader, **packing}
    if part.columns is None:  # every rank has the whole row's
        return parameters.PackedColumnParameter(**options)
    return parameters.PackedvLLMParameter(input_dim=1 - row_dim, **options)


@register_weight_loader_v2_supported_method
class TilefishLinearMethod(LinearMethodBase):
    """Leaves in `layer.tilefish` one matrix for each run of projections with one global scale."""

    def __init__(self, storage: Storage, precision: Literal["exact", "fp8"]) -> None:
        self.storage, self.precision = storage, precision
        self.activation: Literal["silu", "gelu_tanh"] | None = None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        self.widths, self.dtype = list(output_partition_sizes), params_dtype
        k, rows, loader = input_size_per_partition, sum(self.widths), extra["weight_loader"]
        layer.input_size_per_partition, layer.output_size_per_partition = k, rows
        made = {p.name: _parameter(p, rows, k, loader) for p in self.storage.parts(params_dtype)}
        for name in filter(None, (self.storage.global_scale, *self.storage.unused)):
            if name == "weight_shape":
                shape = torch.zeros(2, dtype=torch.int64)
                made[name] = parameters.BasevLLMParameter(data=shape, weight_loader=loader)
            else:  # NaN is refused, should the checkpoint lack it
                scale = torch.full((len(self.widths),), torch.nan, dtype=torch.float32)
                made[name] = parameters.PerTensorScaleParameter(data=scale, weight_loader=loader)
                made[name].dummy_weight_value = 1.0
        for name, parameter in made.items():
            layer.register_parameter(name, parameter)
        self.names = list(made)

    def process_weights_after_loading(self, layer: Any) -> None:
        tensors, name = taken_tensors(layer, self.names), self.storage.global_scale
        scales = tensors[name] if name else torch.ones(len(self.widths))
        pieces, start = [], 0
        for _, run in groupby(range(len(self.widths)), scales.tolist().__getitem__):
            members = list(run)
            rows = slice(start, start := start + sum(self.widths[i] for i in members))
            own = tensors | {name: scales[members[0]]} if name else tensors
            pieces.append(self.storage.matrix(own, f"{layer.prefix}.", self.dtype, rows))
        layer.tilefish = nn.ModuleList(map(QuantizedLinear, pieces))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        matrices = [piece.matrix for piece in layer.tilefish]
        if len(matrices) == 1:
            return tilefish.gemm(x, matrices[0], bias=bias, precision=self.precision)
        widths = [matrix.shape[0] for matrix in matrices]
        biases = [None] * len(widths) if bias is None else bias.split(widths)
        if self.activation is not None:
            return tilefish.gemm(
                x, matrices[0], b2=matrices[1], bias=biases[0], bias2=biases[1],
                activation=self.activation, precision=self.precision,
            )  # fmt: skip
        products = [
            tilefish.gemm(x, matrix, bias=own, precision=self.precision)
            for matrix, own in zip(matrices, biases, strict=True)
        ]
        return torch.cat(products, -1)


class _Activated(nn.Module):
    """Stands for an activation that the product before it has applied."""

    def forward(self, x: Tensor, consumer: nn.Module | None = None) -> Tensor:
        return x


def _activation(module: Any) -> Literal["silu", "gelu_tanh"] | None:
    if type(module).__name__ == "ActAndMulQuant":  # of models that run through transformers
        module = module.act
    if type(module) is SiluAndMul:
        return "silu"
    return "gelu_tanh" if type(module) is GeluAndMul and module.approximate == "tanh" else None


def fuse_gate(mlp: Any) -> None:
    """If this is an MLP whose `gate_up_proj` is ours, makes that return the gated product."""
    if type(mlp).__name__ not in _PLAIN_MLPS or not hasattr(mlp, "gate_up_proj"):
        return
    layer, activation = mlp.gate_up_proj, _activation(getattr(mlp, "act_fn", None))
    method = getattr(layer, "quant_method", None)
    if not isinstance(method, TilefishLinearMethod) or activation is None:
        return
    if len(layer.tilefish) == 1:
        both, rows = layer.tilefish[0].matrix.unpack(), method.widths[0]
        halves = both.section(slice(rows)), both.section(slice(rows, None))
        layer.tilefish = nn.ModuleList(map(QuantizedLinear, halves))
    method.activation, mlp.act_fn = activation, _Activated()
