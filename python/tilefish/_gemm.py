"""The plain, gated and grouped products with 4-bit weights, which are one call in the library."""

import math
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from . import _native
from ._nvfp4 import NVFP4
from ._ops import OPERATORS, tracing
from ._quantized import (
    ABSENT,
    PRECISIONS,
    PREPACKED,
    PREPACKED_V1,
    Precision,
    Quantized,
    one_batch_dim,
)
from ._torch import choose, delivered, product_output, refuse_self_overlap, require


class ClampedSiLU(NamedTuple):
    """The gate g * sigmoid(slope * g) * (u + offset), after g is cut to at most `limit`, and u to
    within +-limit. The defaults are gpt-oss's."""

    slope: float = 1.702
    limit: float = 7.0
    offset: float = 1.0


Activation: TypeAlias = Literal["silu", "gelu_tanh", "relu_squared"] | ClampedSiLU
Gate: TypeAlias = tuple[int, float, float, float]  # tlf_gate

_SILU = (0, 0.0, 0.0, 0.0)
_GATES = {"silu": _SILU, "gelu_tanh": (1, 0.0, 0.0, 0.0), "relu_squared": (2, 0.0, 0.0, 0.0)}
_E4M3 = torch.float8_e4m3fn


def gate_of(activation: Activation) -> Gate:
    if isinstance(activation, ClampedSiLU):
        return 3, activation.slope, activation.limit, activation.offset
    return choose("activation", activation, _GATES)


def prepacked_alike(b: Quantized, b2: Quantized) -> tuple[Quantized, Quantized]:
    """A stored prepack may meet a new one, and a kernel reads one version."""
    if b._layout == PREPACKED_V1 and b2._layout == PREPACKED:
        return b.prepack(), b2
    if b._layout == PREPACKED and b2._layout == PREPACKED_V1:
        return b, b2.prepack()
    return b, b2


def gemm(
    a: Tensor | NVFP4,
    b: Quantized,
    *,
    b2: Quantized | None = None,
    bias: Tensor | None = None,
    bias2: Tensor | None = None,
    ends: Tensor | None = None,
    activation: Activation = "silu",
    activate: bool = False,
    precision: Precision = "exact",
    a_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """a @ b.T + bias, or with `b2`, activation(a @ b.T + bias) * (a @ b2.T + bias2).

    Sums, global scales, biases and the gate are fp32.

    Args:
        a: fp16, bf16 or float8_e4m3fn [..., M, K], or NVFP4 if b is.
        b: [..., N, K]. Either a and b have the same leading sizes, or one of them has none. On a
            GPU, MXFP4 and INT4 must be prepacked.
        b2: of b's shape and format, and prepacked if b is. It keeps its own global scale.
        bias, bias2: [N] or [..., N].
        ends: int32 [groups], read on the device. Rows ends[g - 1] to ends[g] of a [M, K] meet
            matrix g of b [groups, N, K], and rows past the last end get 0.
        activation: "silu", "gelu_tanh", "relu_squared" or a `ClampedSiLU`.
        activate: without b2, whether to apply the activation to the result.
        precision: "fp8" lets the call round both sides to e4m3, if that should be faster.
        a_scale: fp32 [..., M] or [..., M, 1], which multiplies the rows of an FP8 a.
        out_dtype: fp16, bf16 or fp32. By default out's type, else a's: bf16 for FP8, and fp16 for
            NVFP4.
        out: where to write the result, [..., M, N].
        variant: a kernel from `variants("gemm", device)`; None lets the library choose.
    """
    gate, rounding = gate_of(activation), choose("precision", precision, PRECISIONS)
    if not isinstance(a, (Tensor, NVFP4)):
        require("a", a, Tensor)
    require("b", b, Quantized)
    up = ABSENT
    if b2 is not None:
        if require("b2", b2, Quantized)._shape != b._shape:
            raise ValueError(f"b2 has shape {list(b2.shape)}; expected {list(b.shape)}")
        if b2._layout != b._layout:
            b, b2 = prepacked_alike(b, b2)
        up = b2._operand()
    elif gate[0] and not activate:
        raise ValueError(f"activation is {activation!r}; expected b2 or activate=True with it")
    if a_scale is not None:
        a_scale = _row_scales(a_scale, a.shape[:-1])
    shape = _result_shape(a.shape, b._shape, grouped=ends is not None)
    traced = tracing()
    if out is None and out_dtype is None and type(a) is Tensor and a.dtype is not _E4M3:
        result = written = a.new_empty(*shape)  # which has no keywords to parse
    else:
        result = written = product_output(out, out_dtype, shape, _wide_type(a), a.device, traced)

    maybe_copied = False
    if len(shape) != 2:
        bias, bias2 = _joined_bias("bias", bias, shape), _joined_bias("bias2", bias2, shape)
        batched_bias = any(x is not None and x.dim() > 1 for x in (bias, bias2))
        a, joined = _join_batch(a, b, batched_bias, shape)
        a_scale = None if a_scale is None else a_scale.reshape(a.shape[:-1])
        written, maybe_copied = result.reshape(joined), not result.is_contiguous()
        if maybe_copied and not traced:  # a tracer's strides may be symbols
            refuse_self_overlap("out", result)
    left = a._operand() if isinstance(a, NVFP4) else (a, None, None, 1.0, (), None)
    (OPERATORS if traced else _native).gemm(
        *left, *b._operand(), *up, written, a_scale, bias, bias2, ends, *gate, activate, rounding,
        variant,
    )  # fmt: skip
    if maybe_copied:
        result.copy_(written.view(shape))
    return result if out is None else delivered(result, out)


def _wide_type(a: Tensor | NVFP4) -> torch.dtype:
    if isinstance(a, NVFP4):
        return torch.float16
    return torch.bfloat16 if a.dtype == _E4M3 else a.dtype


def _row_scales(a_scale: Tensor, rows: torch.Size) -> Tensor:
    if require("a_scale", a_scale, Tensor).shape == rows:
        return a_scale
    if a_scale.shape != (*rows, 1):
        raise ValueError(
            f"a_scale has shape {list(a_scale.shape)}; expected {list(rows)}, one for each row of a"
        )
    return a_scale.squeeze(-1)


def _result_shape(a: torch.Size, b: torch.Size, grouped: bool) -> tuple[int, ...]:
    if len(a) == 2 and len(b) == (3 if grouped else 2):
        return a[0], b[-2]
    if grouped:
        raise ValueError(
            f"a has shape {list(a)} and b {list(b)}; expected [M, K] and [groups, N, K]"
        )
    if len(b) == 2 and a:
        return (*a[:-1], b[-2])
    if len(a) < 2 or (len(a) > 2 and a[:-2] != b[:-2]):
        raise ValueError(
            f"a has shape {list(a)}; expected [M, K], or the leading sizes of b {list(b)} too"
        )
    return (*b[:-2], a[-2], b[-2])


def _joined_bias(name: str, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    if bias is None or require(name, bias, Tensor).dim() <= 1:
        return bias
    if len(shape) < 3 or bias.shape[:-1] != shape[:-2]:
        raise ValueError(
            f"{name} has shape {list(bias.shape)}; expected [N] or {[*shape[:-2], shape[-1]]}"
        )
    return one_batch_dim(bias, bias.dim() - 1)


def _join_batch(
    a: Tensor | NVFP4, b: Quantized, batched_bias: bool, shape: tuple[int, ...]
) -> tuple[Tensor | NVFP4, tuple[int, ...]]:
    """a and the result's shape, with at most the library's one batch dimension."""
    if isinstance(a, Tensor) and len(b._shape) == 2 and not batched_bias:
        # One tall product reads the weights once, where a batch would read them for each entry.
        rows = math.prod(shape[:-1])
        return a.reshape(rows, a.shape[-1]), (rows, shape[-1])
    if isinstance(a, Tensor):
        a = one_batch_dim(a, a.dim() - 2)
    return a, (math.prod(shape[:-2]), *shape[-2:])
