"""The plain, gated and grouped products with NVFP4 weights, which are one call in the library."""

import math
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from . import _native
from ._nvfp4 import NVFP4, one_batch_dim
from ._ops import OPERATORS, tracing
from ._torch import choose, delivered, product_output, refuse_self_overlap, require

Activation: TypeAlias = Literal["silu", "gelu_tanh"]

_ACTIVATIONS = {"silu": 0, "gelu_tanh": 1}  # tlf_activation


def nvfp4_gemm(
    a: Tensor | NVFP4,
    b: NVFP4,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """a @ b.T + bias, summed in fp32.

    Args:
        a: fp16, bf16 or NVFP4 [..., M, K].
        b: [..., N, K]. Either a and b have the same leading sizes, or one of them has none.
        bias: [N] or [..., N].
        out_dtype: fp16, bf16 or fp32. By default out's type, else a's, or fp16 for an NVFP4 a.
        out: where to write the result, [..., M, N].
        variant: a kernel from `variants("nvfp4_gemm", device)`; None lets the library choose.
    """
    return _gemm(a, require("b", b, NVFP4), None, bias, None, "silu", out_dtype, out, variant)


def nvfp4_dual_gemm(
    a: Tensor | NVFP4,
    b1: NVFP4,
    b2: NVFP4,
    *,
    activation: Activation = "silu",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """activation(a @ b1.T) * (a @ b2.T) in one pass, with the shapes and types of `nvfp4_gemm`.

    b1 and b2 keep their own global scales. Both are prepacked, or neither is.
    """
    b1, b2 = require("b1", b1, NVFP4), require("b2", b2, NVFP4)
    return _gemm(a, b1, b2, None, None, activation, out_dtype, out, variant)


def nvfp4_grouped_gemm(
    a: Tensor | NVFP4,
    b: NVFP4,
    ends: Tensor,
    *,
    b2: NVFP4 | None = None,
    activation: Activation = "silu",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """Multiplies rows ends[g - 1] to ends[g] of a [M, K] by matrix g of b [groups, N, K].

    `ends` is int32 [groups], and is read on the device. Rows past the last end get 0. With `b2` the
    product is gated, as in `nvfp4_dual_gemm`.
    """
    b, ends = require("b", b, NVFP4), require("ends", ends, Tensor)
    b2 = None if b2 is None else require("b2", b2, NVFP4)
    return _gemm(a, b, b2, None, ends, activation, out_dtype, out, variant)


def _gemm(
    a: Tensor | NVFP4,
    b: NVFP4,
    b2: NVFP4 | None,
    bias: Tensor | None,
    ends: Tensor | None,
    activation: str,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
    variant: str | None,
) -> Tensor:
    gate = choose("activation", activation, _ACTIVATIONS)
    if not isinstance(a, (Tensor, NVFP4)):
        require("a", a, Tensor)
    if b2 is not None and b2._shape != b._shape:
        raise ValueError(f"b2 has shape {list(b2.shape)}; expected {list(b.shape)}")
    shape = _result_shape(a.shape, b._shape, grouped=ends is not None)
    traced = tracing()
    if out is None and out_dtype is None and type(a) is Tensor:
        result = written = a.new_empty(*shape)  # which has no keywords to parse
    else:
        dtype = torch.float16 if isinstance(a, NVFP4) else a.dtype
        result = written = product_output(out, out_dtype, shape, dtype, a.device, traced)

    maybe_copied = False
    if len(shape) != 2:
        a, bias, joined = _join_batch(a, b, bias, shape)
        written, maybe_copied = result.reshape(joined), not result.is_contiguous()
        if maybe_copied and not traced:  # a tracer's strides may be symbols
            refuse_self_overlap("out", result)
    left = a._operand() if isinstance(a, NVFP4) else (a, None, None, 1.0, ())
    up = (None, None, None, 1.0, ()) if b2 is None else b2._operand()
    (OPERATORS if traced else _native).nvfp4_gemm(
        *left, *b._operand(), *up, written, bias, ends, gate, variant
    )
    if maybe_copied:
        result.copy_(written.view(shape))
    return result if out is None else delivered(result, out)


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


def _join_batch(
    a: Tensor | NVFP4, b: NVFP4, bias: Tensor | None, shape: tuple[int, ...]
) -> tuple[Tensor | NVFP4, Tensor | None, tuple[int, ...]]:
    """a, bias and the result's shape, with at most the library's one batch dimension."""
    batched_bias = bias is not None and require("bias", bias, Tensor).dim() > 1
    if isinstance(a, Tensor) and len(b.shape) == 2 and not batched_bias:
        # One tall product reads the weights once, where a batch would read them for each entry.
        rows = math.prod(shape[:-1])
        return a.reshape(rows, a.shape[-1]), bias, (rows, shape[-1])
    if bias is not None and batched_bias:
        if len(shape) < 3 or bias.shape[:-1] != shape[:-2]:
            raise ValueError(
                f"bias has shape {list(bias.shape)}; expected [N] or {[*shape[:-2], shape[-1]]}"
            )
        bias = one_batch_dim(bias, bias.dim() - 1)
    if isinstance(a, Tensor):
        a = one_batch_dim(a, a.dim() - 2)
    return a, bias, (math.prod(shape[:-2]), *shape[-2:])
