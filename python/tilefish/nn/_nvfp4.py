"""Linear layers, gated MLPs and experts with NVFP4 weights and 16-bit activations.

A module holds its weights only as a prepack. Its state dict has ModelOpt's names and layout.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._checkpoint import FOREIGN_PARTS, MODELOPT, checked_matrix
from .._nvfp4 import _PLAIN, _PREPACKED, NVFP4, global_scales, quantize_nvfp4
from .._nvfp4_gemm import _ACTIVATIONS, Activation, nvfp4_dual_gemm, nvfp4_gemm, nvfp4_grouped_gemm
from .._torch import choose, require
from ._dense import PROJECTIONS, frozen_bias, linear_parts, required_activation, stacked_activation
from ._state import Stored


class NVFP4Weight(Stored):
    """One NVFP4 matrix, or a stack of them."""

    packed: Tensor
    global_scale_bits: Tensor

    def __init__(self, weight: NVFP4) -> None:
        super().__init__()
        self.weight_shape = tuple(require("weight", weight, NVFP4).shape)
        self._hold(weight)

    def _hold(self, weight: NVFP4) -> None:
        self.register_buffer("packed", weight.prepack().data, persistent=False)
        # As integers, which a cast of the model to 16 bits leaves alone.
        bits = global_scales(weight).view(torch.int32)
        self.register_buffer("global_scale_bits", bits, persistent=False)

    @property
    def matrix(self) -> NVFP4:
        """The prepacked weight. It shares the module's memory."""
        scale = self.global_scale_bits.view(torch.float32)
        return NVFP4.__new__(NVFP4)._assign(_PREPACKED, self.weight_shape, self.packed, None, scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_bytes(x: Tensor) -> Tensor:
            """Module.type() casts integers too, which would destroy the weight."""
            result = fn(x)
            is_cast = not x.is_floating_point() and result.dtype != x.dtype
            return x.to(result.device) if is_cast else result

        return super()._apply(keeping_bytes, recurse)  # type: ignore[no-untyped-call]

    def _stored_names(self, prefix: str) -> tuple[str, ...]:
        return MODELOPT.names(prefix)

    def _foreign_names(self, prefix: str) -> tuple[str, ...]:
        return tuple(prefix + part for part in FOREIGN_PARTS)

    def _export(self) -> tuple[Tensor, ...]:
        held = self.matrix
        if self.packed.is_meta:
            plain = NVFP4._empty(_PLAIN, held.shape, held.device, held.global_scale)
        else:
            plain = held.unpack()
        assert plain.scales is not None
        global_scale = global_scales(plain).reshape(self.weight_shape[:-2])
        return plain.data, plain.scales.view(torch.float8_e4m3fn), global_scale

    def _import(self, prefix: str, tensors: list[Tensor], assign: bool) -> None:
        weight = checked_matrix(prefix, MODELOPT, *tensors)
        if weight.shape != self.weight_shape:
            raise ValueError(
                f"{prefix}weight holds {list(weight.shape)} values; "
                f"expected {list(self.weight_shape)}"
            )
        if assign:
            self._hold(weight)
        elif self.packed.is_meta:
            raise ValueError(f"{prefix}weight is on meta; expected assign=True or to_empty() first")
        else:  # in place, so that a captured graph sees the new values
            self.packed.copy_(weight.to(self.packed.device).prepack().data)
            self.global_scale_bits.copy_(global_scales(weight).view(torch.int32))

    def extra_repr(self) -> str:
        return f"shape={list(self.weight_shape)}"


class NVFP4Linear(NVFP4Weight):
    """x @ weight.T + bias, for fp16 or bf16 x [..., in_features]."""

    bias: nn.Parameter | None

    def __init__(self, weight: NVFP4, bias: Tensor | None = None) -> None:
        if len(require("weight", weight, NVFP4).shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}; expected [out, in]")
        super().__init__(weight)
        self.out_features, self.in_features = self.weight_shape
        self.register_parameter("bias", frozen_bias(bias, self.out_features, weight.device))

    @classmethod
    def from_dense(cls, linear: nn.Module) -> "NVFP4Linear":
        """Quantises a Linear, or GPT-2's Conv1D. Its input size is a multiple of 16."""
        weight, bias = linear_parts(linear)
        return cls(quantize_nvfp4(weight), bias)

    def forward(self, x: Tensor) -> Tensor:
        return nvfp4_gemm(x, self.matrix, bias=self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, bias={self.bias is not None}"


def _check_gated(gate: Sequence[int], up: Sequence[int], down: Sequence[int]) -> None:
    if up != gate:
        raise ValueError(f"up_proj has shape {list(up)}; expected gate_proj's, {list(gate)}")
    if down[:-2] != gate[:-2] or down[-1] != gate[-2]:
        raise ValueError(
            f"down_proj has shape {list(down)}; expected it to take the {gate[-2]} outputs of "
            f"gate_proj {list(gate)}"
        )


class NVFP4GatedMLP(nn.Module):
    """down_proj(activation(gate_proj(x)) * up_proj(x)) as a dual GEMM and a plain one."""

    def __init__(
        self,
        gate_proj: NVFP4Linear,
        up_proj: NVFP4Linear,
        down_proj: NVFP4Linear,
        activation: Activation = "silu",
    ) -> None:
        super().__init__()
        choose("activation", activation, _ACTIVATIONS)
        self.activation = activation
        self.gate_proj = require("gate_proj", gate_proj, NVFP4Linear)
        self.up_proj = require("up_proj", up_proj, NVFP4Linear)
        self.down_proj = require("down_proj", down_proj, NVFP4Linear)
        _check_gated(gate_proj.weight_shape, up_proj.weight_shape, down_proj.weight_shape)
        if gate_proj.bias is not None or up_proj.bias is not None:
            raise NotImplementedError("gate_proj or up_proj has a bias, which the dual GEMM lacks")

    @classmethod
    def from_dense(cls, mlp: nn.Module) -> "NVFP4GatedMLP":
        """Quantises a module with `gate_proj`, `up_proj`, `down_proj` and `act_fn`, as Llama's."""
        activation = required_activation("mlp", mlp)
        gate, up, down = (NVFP4Linear.from_dense(mlp.get_submodule(name)) for name in PROJECTIONS)
        return cls(gate, up, down, activation)

    def gated(self, x: Tensor) -> Tensor:
        """The input of the down projection."""
        gate, up = self.gate_proj.matrix, self.up_proj.matrix
        return nvfp4_dual_gemm(x, gate, up, activation=self.activation)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(self.gated(x))
        return out

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class NVFP4Experts(nn.Module):
    """Gated MLPs over routed tokens, as two grouped GEMMs. It never waits for the device.

    Args:
        gate_proj, up_proj: [experts, intermediate, hidden].
        down_proj: [experts, hidden, intermediate].
    """

    def __init__(
        self, gate_proj: NVFP4, up_proj: NVFP4, down_proj: NVFP4, activation: Activation = "silu"
    ) -> None:
        super().__init__()
        choose("activation", activation, _ACTIVATIONS)
        self.activation = activation
        self.gate_proj, self.up_proj, self.down_proj = map(
            NVFP4Weight, (gate_proj, up_proj, down_proj)
        )
        if len(gate_proj.shape) != 3:
            raise ValueError(
                f"gate_proj has shape {list(gate_proj.shape)}; expected [experts, rows, K]"
            )
        _check_gated(gate_proj.shape, up_proj.shape, down_proj.shape)
        self.num_experts = gate_proj.shape[0]

    @classmethod
    def from_dense(cls, experts: nn.Module | Sequence[nn.Module]) -> "NVFP4Experts":
        """Quantises a list of gated MLPs, or transformers' stacked `gate_up_proj`, `down_proj`."""
        if isinstance(experts, Sequence | nn.ModuleList):
            return cls._from_list(list(experts))
        if (activation := stacked_activation(experts)) is None:
            raise NotImplementedError(
                f"experts is a {type(experts).__name__}; expected only gate_up_proj [E, 2 I, H] "
                "and down_proj [E, H, I], gated by SiLU or tanh GELU"
            )
        weights = (*experts.get_parameter("gate_up_proj").chunk(2, 1), experts.down_proj)
        gate, up, down = (quantize_nvfp4(require("weight", w, Tensor).detach()) for w in weights)
        return cls(gate, up, down, activation)

    @classmethod
    def _from_list(cls, mlps: list[nn.Module]) -> "NVFP4Experts":
        activations = {required_activation(f"experts[{i}]", mlp) for i, mlp in enumerate(mlps)}
        if len(activations) != 1:
            raise ValueError(f"experts has the activations {sorted(activations)}; expected one")

        def quantized(name: str) -> NVFP4:
            parts = [linear_parts(mlp.get_submodule(name)) for mlp in mlps]
            if any(bias is not None for _, bias in parts):
                raise NotImplementedError(f"an expert's {name} has a bias; expected none")
            return NVFP4.stack(quantize_nvfp4(weight) for weight, _ in parts)

        gate, up, down = map(quantized, PROJECTIONS)
        return cls(gate, up, down, activations.pop())

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sums each token's experts' outputs, weighted. An index out of range adds nothing.

        `hidden_states` is [..., hidden]; the experts' numbers and their weights are [..., k].
        """
        leading = hidden_states.shape[:-1]
        if top_k_index.shape[:-1] != leading or top_k_weights.shape != top_k_index.shape:
            raise ValueError(
                f"top_k_index has shape {list(top_k_index.shape)} and top_k_weights "
                f"{list(top_k_weights.shape)}; expected both to be {list(leading)} and then k"
            )
        if top_k_index.is_floating_point():  # topk() returns the weights first
            raise TypeError(f"top_k_index has type {top_k_index.dtype}; expected integers")
        count, index = self.num_experts, top_k_index.long()
        absent = (index < 0) | (index >= count)
        chosen, order = index.masked_fill(absent, count).flatten().sort(stable=True)
        experts = torch.arange(count, device=chosen.device)
        ends = torch.searchsorted(chosen, experts, right=True, out_int32=True)

        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        rows = tokens[order // top_k_index.shape[-1]]
        gate, up = self.gate_proj.matrix, self.up_proj.matrix
        rows = nvfp4_grouped_gemm(rows, gate, ends, b2=up, activation=self.activation)
        rows = nvfp4_grouped_gemm(rows, self.down_proj.matrix, ends)

        # Undoing the sort and then summing has a fixed order, which index_add_ does not.
        routed = torch.empty_like(rows).index_copy_(0, order, rows)
        routed = routed.view(*top_k_index.shape, rows.shape[-1])
        weights = top_k_weights.float().masked_fill(absent, 0)  # they may be NaN
        return (routed * weights[..., None]).sum(-2).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
