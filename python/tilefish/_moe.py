"""A whole layer of experts, as one call in the library."""

import math

import torch
from torch import Tensor

from . import _native
from ._gemm import Activation, gate_of, prepacked_alike
from ._ops import OPERATORS, tracing
from ._quantized import ABSENT, PRECISIONS, Precision, Quantized
from ._torch import choose, delivered, product_output, refuse_self_overlap, require


def check_routing(x: Tensor, ids: Tensor, weights: Tensor, names: tuple[str, str]) -> None:
    leading, shape = x.shape[:-1], require(names[0], ids, Tensor).shape
    if require(names[1], weights, Tensor).shape != shape or not shape or shape[:-1] != leading:
        raise ValueError(
            f"{names[0]} has shape {list(shape)} and {names[1]} {list(weights.shape)}; expected "
            f"both to be {list(leading)} and then k"
        )
    if ids.is_floating_point():  # topk() returns the weights first
        raise TypeError(f"{names[0]} has type {ids.dtype}; expected integers")


def _stack(name: str, matrix: Quantized) -> Quantized:
    if len(require(name, matrix, Quantized)._shape) != 3:
        raise ValueError(f"{name} has shape {list(matrix.shape)}; expected [experts, rows, K]")
    return matrix


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate: Quantized | None,
    up: Quantized,
    down: Quantized,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = "silu",
    weights_first: bool = False,
    first_expert: int = 0,
    total_experts: int | None = None,
    precision: Precision = "exact",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """For each token, the weighted sum of down(activation(gate(x)) * up(x)) over its experts.

    It never waits for the device, so one captured graph serves any routing.

    Args:
        x: fp16 or bf16 [..., hidden].
        expert_ids: int32 or int64 [..., k]. An id outside these experts adds nothing.
        expert_weights: fp16, bf16 or fp32 [..., k].
        gate, up: [experts, inner, hidden]. With no gate, an expert is down(activation(up(x))).
        down: [experts, hidden, inner].
        gate_bias, up_bias, down_bias: [experts, rows of that matrix].
        weights_first: a weight multiplies the expert's input, not its output, as in Llama 4.
        first_expert: the id of the first of these experts, if they are a shard of the layer.
        total_experts: the whole layer's, which only guides the choice of kernels.
        activation, precision, out_dtype, out, variant: as `gemm` takes them.
    """
    numbers, rounding = gate_of(activation), choose("precision", precision, PRECISIONS)
    shape = require("x", x, Tensor).shape
    if not shape:
        raise ValueError("x has shape []; expected [..., hidden]")
    check_routing(x, expert_ids, expert_weights, ("expert_ids", "expert_weights"))
    up, down = _stack("up", up), _stack("down", down)
    if gate is not None and _stack("gate", gate)._layout != up._layout:
        gate, up = prepacked_alike(gate, up)
    traced = tracing()
    if out is None and out_dtype is None and type(x) is Tensor:
        result = written = x.new_empty(*shape)
    else:
        result = written = product_output(out, out_dtype, shape, x.dtype, x.device, traced)

    maybe_copied = False
    if len(shape) != 2:
        tokens = math.prod(shape[:-1])
        x, expert_ids, expert_weights, written = (
            t.reshape(tokens, t.shape[-1]) for t in (x, expert_ids, expert_weights, result)
        )
        maybe_copied = not result.is_contiguous()
        if maybe_copied and not traced:
            refuse_self_overlap("out", result)
    (OPERATORS if traced else _native).moe(
        x, expert_ids, expert_weights, *(ABSENT if gate is None else gate._operand()),
        *up._operand(), *down._operand(), written, gate_bias, up_bias, down_bias, *numbers,
        rounding, weights_first, first_expert, 0 if total_experts is None else total_experts,
        variant,
    )  # fmt: skip
    if maybe_copied:
        result.copy_(written.view(shape))
    return result if out is None else delivered(result, out)
