"""Linear layers, gated MLPs and experts with 4-bit weights and 16-bit activations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .._formats import Format, quantize
from .._gemm import Activation, gate_of, gemm
from .._moe import check_routing, moe
from .._quantized import PRECISIONS, Precision, Quantized
from .._torch import HALF_TYPES, autocast_input, choose, require
from ._dense import PROJECTIONS, linear_parts, required_activation, stacked_activation
from ._weight import QuantizedWeight

L = TypeVar("L", bound="QuantizedLinear")
M = TypeVar("M", bound="GatedMLP")
E = TypeVar("E", bound="Experts")


def _checked_precision(precision: Precision) -> Precision:
    choose("precision", precision, PRECISIONS)
    return precision


class QuantizedLinear(QuantizedWeight):
    """x @ weight.T + bias, for fp16 or bf16 x [..., in_features]. `precision` is `gemm`'s."""

    _WEIGHT: ClassVar[type[Quantized]] = Quantized
    precision: Precision = "exact"  # for a pickle that has none

    def __init__(
        self, weight: Quantized, bias: Tensor | None = None, *, precision: Precision = "exact"
    ) -> None:
        if len(require("weight", weight, self._WEIGHT).shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}; expected [out, in]")
        super().__init__(weight, bias)
        self.out_features, self.in_features = self.weight_shape
        self.precision = _checked_precision(precision)

    @classmethod
    def from_dense(
        cls: type[L],
        linear: nn.Module,
        format: Format = "nvfp4",
        *,
        precision: Precision = "exact",
        **options: Any,
    ) -> L:
        """Quantises a Linear, or GPT-2's Conv1D. The options are `quantize`'s."""
        weight, bias = linear_parts(linear)
        return cls(quantize(weight, format, **options), bias, precision=precision)

    def forward(self, x: Tensor) -> Tensor:
        return gemm(autocast_input(x), self.matrix, bias=self.bias, precision=self.precision)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features} -> {self.out_features}, bias={self.bias is not None}, "
            f"format={self._kind.format!r}, precision={self.precision!r}"
        )


def _check_projections(
    gate: QuantizedWeight | None, up: QuantizedWeight, down: QuantizedWeight
) -> None:
    shape, down_shape = up.weight_shape, down.weight_shape
    if gate is not None and shape != gate.weight_shape:
        raise ValueError(
            f"up_proj has shape {list(shape)}; expected gate_proj's, {list(gate.weight_shape)}"
        )
    if gate is not None and up._scheme != gate._scheme:
        raise ValueError(f"up_proj is {up.matrix}; expected the format of gate_proj, {gate.matrix}")
    if down_shape[:-2] != shape[:-2] or down_shape[-1] != shape[-2]:
        raise ValueError(
            f"down_proj has shape {list(down_shape)}; expected it to take the {shape[-2]} outputs "
            f"of up_proj {list(shape)}"
        )


class GatedMLP(nn.Module):
    """down_proj(activation(gate_proj(x)) * up_proj(x)) as a gated GEMM and a plain one.

    Args:
        precision: sets that of the three layers. By default each keeps its own, and the gated
            product is exact unless both of its layers allow FP8.
    """

    _LINEAR: ClassVar[type[QuantizedLinear]] = QuantizedLinear

    def __init__(
        self,
        gate_proj: QuantizedLinear,
        up_proj: QuantizedLinear,
        down_proj: QuantizedLinear,
        activation: Activation = "silu",
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__()
        gate_of(activation)
        self.activation = activation
        self.gate_proj = require("gate_proj", gate_proj, self._LINEAR)
        self.up_proj = require("up_proj", up_proj, self._LINEAR)
        self.down_proj = require("down_proj", down_proj, self._LINEAR)
        _check_projections(gate_proj, up_proj, down_proj)
        if precision is not None:
            self.precision = precision

    @classmethod
    def from_dense(cls: type[M], mlp: nn.Module, format: Format = "nvfp4", **options: Any) -> M:
        """Quantises a module with `gate_proj`, `up_proj`, `down_proj` and `act_fn`, as Llama's.

        The options are those of `QuantizedLinear.from_dense`.
        """
        activation = required_activation("mlp", mlp)
        layers = (mlp.get_submodule(name) for name in PROJECTIONS)
        gate, up, down = (cls._LINEAR.from_dense(layer, format, **options) for layer in layers)
        return cls(gate, up, down, activation)

    @property
    def precision(self) -> Precision:
        """That of the gated product. Setting it sets all three layers'."""
        return "exact" if self.gate_proj.precision == "exact" else self.up_proj.precision

    @precision.setter
    def precision(self, precision: Precision) -> None:
        for layer in (self.gate_proj, self.up_proj, self.down_proj):
            layer.precision = _checked_precision(precision)

    def gated(self, x: Tensor) -> Tensor:
        """The input of the down projection."""
        gate, up = self.gate_proj, self.up_proj
        return gemm(
            autocast_input(x), gate.matrix, b2=up.matrix, bias=gate.bias, bias2=up.bias,
            activation=self.activation, precision=self.precision,
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(self.gated(x))
        return out

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class Experts(nn.Module):
    """MLPs over routed tokens, as one call of `moe`, whose arguments it takes.

    Args:
        gate_proj, up_proj: [experts, intermediate, hidden]. The gate may be None.
        down_proj: [experts, outputs, intermediate].
    """

    _WEIGHT: ClassVar[type[Quantized]] = Quantized

    # For a pickle that has none of these.
    precision: Precision = "exact"
    weights_first = False
    first_expert = 0
    total_experts: int | None = None

    def __init__(
        self,
        gate_proj: Quantized | None,
        up_proj: Quantized,
        down_proj: Quantized,
        activation: Activation = "silu",
        *,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        weights_first: bool = False,
        first_expert: int = 0,
        total_experts: int | None = None,
        precision: Precision = "exact",
    ) -> None:
        super().__init__()
        gate_of(activation)
        self.activation, self.precision = activation, _checked_precision(precision)
        self.weights_first = weights_first
        self.first_expert, self.total_experts = first_expert, total_experts

        def held(name: str, weight: Quantized, bias: Tensor | None) -> QuantizedWeight:
            if len(shape := require(name, weight, self._WEIGHT).shape) != 3:
                raise ValueError(f"{name} has shape {list(shape)}; expected [experts, rows, K]")
            return QuantizedWeight(weight, bias)

        if gate_proj is None and gate_bias is not None:
            raise ValueError("gate_bias is given; expected gate_proj with it")
        self.gate_proj = None if gate_proj is None else held("gate_proj", gate_proj, gate_bias)
        self.up_proj = held("up_proj", up_proj, up_bias)
        self.down_proj = held("down_proj", down_proj, down_bias)
        _check_projections(self.gate_proj, self.up_proj, self.down_proj)
        self.num_experts = up_proj.shape[0]

    @classmethod
    def from_dense(
        cls: type[E],
        experts: nn.Module | Sequence[nn.Module],
        format: Format = "nvfp4",
        *,
        precision: Precision = "exact",
        **options: Any,
    ) -> E:
        """Quantises a list of gated MLPs, or transformers' stacked `gate_up_proj`, `down_proj`.

        The options are `quantize`'s.
        """

        def rounded(weight: Tensor) -> Quantized:
            return quantize(weight, format, **options)

        if isinstance(experts, Sequence | nn.ModuleList):
            return cls._from_list(list(experts), rounded, precision)
        if (activation := stacked_activation(experts)) is None:
            raise NotImplementedError(
                f"experts is a {type(experts).__name__}; expected only gate_up_proj [E, 2 I, H] "
                "and down_proj [E, H, I], gated by SiLU or tanh GELU"
            )
        weights = (*experts.get_parameter("gate_up_proj").chunk(2, 1), experts.down_proj)
        gate, up, down = (rounded(require("weight", w, Tensor).detach()) for w in weights)
        return cls(gate, up, down, activation, precision=precision)

    @classmethod
    def _from_list(
        cls: type[E],
        mlps: list[nn.Module],
        rounded: Callable[[Tensor], Quantized],
        precision: Precision,
    ) -> E:
        activations = {required_activation(f"experts[{i}]", mlp) for i, mlp in enumerate(mlps)}
        if len(activations) != 1:
            raise ValueError(f"experts has the activations {sorted(activations)}; expected one")

        def stacked(name: str) -> tuple[Quantized, Tensor | None]:
            parts = [linear_parts(mlp.get_submodule(name)) for mlp in mlps]
            biases = [bias for _, bias in parts if bias is not None]
            if 0 < len(biases) < len(parts):
                raise ValueError(f"only some experts' {name} has a bias; expected all or none")
            weights = Quantized.stack(rounded(weight) for weight, _ in parts)
            return weights, torch.stack(biases) if biases else None

        (gate, gate_bias), (up, up_bias), (down, down_bias) = map(stacked, PROJECTIONS)
        return cls(
            gate, up, down, activations.pop(), gate_bias=gate_bias, up_bias=up_bias,
            down_bias=down_bias, precision=precision,
        )  # fmt: skip

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sums each token's experts' outputs, weighted. An index out of range adds nothing.

        `hidden_states` is [..., hidden]; the experts' numbers and their weights are [..., k].
        """
        hidden_states = autocast_input(require("hidden_states", hidden_states, Tensor))
        check_routing(hidden_states, top_k_index, top_k_weights, ("top_k_index", "top_k_weights"))
        if top_k_index.dtype not in (torch.int64, torch.int32):
            top_k_index = top_k_index.long()
        if top_k_weights.dtype not in (torch.float32, *HALF_TYPES):
            top_k_weights = top_k_weights.float()
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        learns = top_k_weights.requires_grad and torch.is_grad_enabled()
        if (learns or down.weight_shape[1] != up.weight_shape[2]) and not self.weights_first:
            return self._in_steps(hidden_states, top_k_index, top_k_weights)
        return moe(
            hidden_states, top_k_index, top_k_weights, None if gate is None else gate.matrix,
            up.matrix, down.matrix, gate_bias=None if gate is None else gate.bias,
            up_bias=up.bias, down_bias=down.bias, activation=self.activation,
            weights_first=self.weights_first, first_expert=self.first_expert,
            total_experts=self.total_experts, precision=self.precision,
        )  # fmt: skip

    def _in_steps(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """For what `moe` lacks: a router's gradient, and a result of another width than x."""
        gate, up, down, count = self.gate_proj, self.up_proj, self.down_proj, self.num_experts
        ids = ids.long() - self.first_expert
        absent = (ids < 0) | (ids >= count)
        chosen, order = ids.masked_fill(absent, count).flatten().sort(stable=True)
        experts = torch.arange(count, device=ids.device)
        ends = torch.searchsorted(chosen, experts, right=True, out_int32=True)
        product = partial(gemm, ends=ends, precision=self.precision)
        rows = x.reshape(-1, x.shape[-1])[order // ids.shape[-1]]
        if gate is None:
            rows = product(rows, up.matrix, bias=up.bias, activation=self.activation, activate=True)
        else:
            rows = product(
                rows, gate.matrix, b2=up.matrix, bias=gate.bias, bias2=up.bias,
                activation=self.activation,
            )  # fmt: skip
        rows = product(rows, down.matrix, bias=down.bias)
        routed = rows[order.argsort()].view(*ids.shape, rows.shape[-1])
        return (routed * weights.float().masked_fill(absent, 0)[..., None]).sum(-2).to(x.dtype)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, precision={self.precision!r}"
