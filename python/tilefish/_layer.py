"""The steps between a layer's products: add and normalise; rotate and append to the cache."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import _native
from ._ops import OPERATORS, tracing
from ._torch import delivered, product_output, refuse_self_overlap, require

_FP32 = torch.finfo(torch.float32)


def _flat(name: str, x: Tensor | None, leading: Sequence[int], trailing: int) -> Tensor | None:
    """The tensor with its leading dimensions as one."""
    if x is None:
        return None
    shape, count = require(name, x, Tensor).shape, len(leading)
    if len(shape) != count + trailing or shape[:count] != leading:
        raise ValueError(
            f"{name} has shape {list(shape)}; expected {list(leading)} and then {trailing} more "
            "dimensions"
        )
    return x if count == 1 else x.reshape(math.prod(leading), *shape[count:])


def _flat_output(
    name: str, x: Tensor | None, leading: Sequence[int], traced: bool
) -> Tensor | None:
    if x is not None and not traced and not x.is_contiguous():
        refuse_self_overlap(name, x)
    return None if x is None else _flat(name, x, leading, x.dim() - len(leading))


def _unflatten(written: Tensor | None, result: Tensor | None) -> None:
    """Flattening may have copied an output that is not contiguous."""
    if written is not None and result is not None and not result.is_contiguous():
        result.copy_(written.view(result.shape))


def _output(name: str, given: Tensor | None, like: Tensor, traced: bool) -> Tensor:
    if given is not None and require(name, given, Tensor).shape != like.shape:
        raise ValueError(f"{name} has shape {list(given.shape)}; expected {list(like.shape)}")
    return product_output(given, None, like.shape, like.dtype, like.device, traced)


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Adds the residual, and applies an RMS norm to the rounded sum.

    Args:
        x: fp16 or bf16 [..., width], with a width that is a multiple of 8, at most 32,768.
        residual: as x, or None for the norm alone.
        weight: fp16, bf16 or fp32 [width].
        weight_offset: added to the weight. Gemma's is 1.
        out_dtype: x's type, or float8_e4m3fn.
        out, sum_out: where the results go. To work in place, each may be x or residual.

    Returns:
        (normed, sum), where the sum is x itself if there is nothing to add. In FP8, (normed, sum,
        scale): `gemm` takes the first and the last as its `a` and `a_scale`.
    """
    shape, traced = require("x", x, Tensor).shape, tracing()
    if not shape:
        raise ValueError("x has shape []; expected [..., width]")
    leading = shape[:-1]
    normed = product_output(out, out_dtype, shape, x.dtype, x.device, traced)
    total = None if residual is None and sum_out is None else _output("sum_out", sum_out, x, traced)
    in_fp8 = normed.dtype == torch.float8_e4m3fn
    scale = torch.empty(leading, dtype=torch.float32, device=x.device) if in_fp8 else None
    call = (OPERATORS if traced else _native).add_rms_norm
    if len(leading) == 1:
        call(x, residual, weight, total, normed, scale, eps, weight_offset, None)
    else:
        sums = _flat_output("sum_out", total, leading, traced)
        rows = _flat_output("out", normed, leading, traced)
        call(
            _flat("x", x, leading, 1), _flat("residual", residual, leading, 1), weight, sums, rows,
            _flat("scale", scale, leading, 0), eps, weight_offset, None,
        )  # fmt: skip
        _unflatten(sums, total)
        _unflatten(rows, normed)
    normed = normed if out is None else delivered(normed, out)
    total = x if total is None else total if sum_out is None else delivered(total, sum_out)
    return (normed, total) if scale is None else (normed, total, scale)


def _scale(name: str, scale: float | Tensor | None) -> tuple[Tensor | None, float]:
    """As the library's two fields, where a number of 0 is an absent one."""
    if scale is None or isinstance(scale, Tensor):
        return scale, 0.0
    if not isinstance(scale, int | float):
        raise TypeError(f"{name} is of type {type(scale).__name__}; expected a number or a Tensor")
    if not _FP32.tiny <= scale <= _FP32.max:
        raise ValueError(f"{name} is {scale}; expected a positive number within fp32's range")
    return None, scale


def kv_append(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    q: Tensor | None = None,
    q_out: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
    rotary_start: int = 0,
) -> Tensor | None:
    """Writes new keys and values to the caches. It can first normalise and rotate q and k.

    Args:
        k, v: fp16 or bf16 [..., kv_heads, dim]. v may have another dim, or be None.
        k_cache, v_cache: [pages, page_size, kv_heads, dim] or [slots, kv_heads, dim], of k's type
            or float8_e4m3fn, in any layout that `attention` reads without a copy.
        slots: int32 or int64 [...]: page * page_size + row. One outside the cache is skipped.
        k_scale, v_scale: an FP8 cache gets x / scale, saturating. A number, or fp32 on the device:
            one, or one for each KV head.
        q: [..., heads, dim].
        q_out: where q's result goes. It may be q.
        q_norm, k_norm: [dim], the weights of an RMS norm over each head.
        eps, weight_offset: for those norms, as `add_rms_norm` takes them.
        cos, sin: the rotary tables, [rows, pairs] with `positions` and [..., pairs] without.
            `pairs` is a multiple of 8, and at most half the dim.
        positions: int32 or int64 [...]: each token's row, which is clamped to the tables.
        interleaved: pair i is elements 2i and 2i + 1, and not i and i + pairs.
        rotary_start: the first element that turns, a multiple of 16.

    Returns:
        q, normalised and rotated, if it was given.
    """
    shape, traced = require("k", k, Tensor).shape, tracing()
    if len(shape) < 2:
        raise ValueError(f"k has shape {list(shape)}; expected [..., kv_heads, dim]")
    scales = *_scale("k_scale", k_scale), *_scale("v_scale", v_scale)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if isinstance(cache, Tensor) and not traced:
            if cache.is_neg():
                raise ValueError(f"{name} is a negated view; expected a plain tensor")
            increment_version(cache)
    if q is None and q_out is not None:
        raise ValueError("q_out is given, but q is None; expected q too")
    result = written = (
        None if q is None else _output("q_out", q_out, require("q", q, Tensor), traced)
    )
    keys: Tensor | None = k
    places: Tensor | None = slots
    if len(shape) != 3:
        leading = shape[:-2]
        keys, v, q = _flat("k", k, leading, 2), _flat("v", v, leading, 2), _flat("q", q, leading, 2)
        places = _flat("slots", slots, leading, 0)
        if positions is None:
            cos, sin = _flat("cos", cos, leading, 1), _flat("sin", sin, leading, 1)
        positions = _flat("positions", positions, leading, 0)
        written = _flat_output("q_out", result, leading, traced)
    (OPERATORS if traced else _native).kv_append(
        keys, v, k_cache, v_cache, places, *scales, q, written, q_norm, k_norm,
        0.0 if q_norm is None and k_norm is None else eps, weight_offset, cos, sin, positions,
        interleaved, rotary_start, None,
    )  # fmt: skip
    if written is not result:
        _unflatten(written, result)
    return result if result is None or q_out is None else delivered(result, q_out)
