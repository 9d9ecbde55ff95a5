"""Attention over padded, paged and packed batches.

These functions allocate results and leave the checks to the library, to keep an eager call cheap.
"""

from collections.abc import Sequence
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from typing_extensions import Unpack

from . import _native
from ._key_blocks import KeyBlocks, key_block_fields
from ._ops import OPERATORS, tracing
from ._torch import HALF_TYPES, PLAIN_TYPES, delivered, require, writable

Scale = Tensor | float | None

_E4M3 = torch.float8_e4m3fn
_FLOAT_MAX = torch.finfo(torch.float32).max
_DENSE = None, None, 0, 0
_UNSCALED = None, None, None, None


class _Options(TypedDict, total=False):
    causal: bool
    scale: float | None
    window: tuple[int, int]
    softcap: float
    sinks: Tensor | None
    mask: Tensor | None
    kv_lengths: Tensor | None
    block_table: Tensor | None
    key_blocks: KeyBlocks | None
    q_scale: Scale
    k_scale: Scale
    v_scale: Scale
    out: Tensor | None
    variant: str | None


def autocast_inputs(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Casts q, k and v to autocast's type, unless the kernels take them as they are."""
    types = [require(name, x, Tensor).dtype for name, x in (("q", q), ("k", k), ("v", v))]
    device = q.device.type
    served = types[0] in HALF_TYPES and types[1] == types[2] and types[1] in (types[0], _E4M3)
    if (
        served
        or types[0] == _E4M3
        or device not in ("cpu", "cuda")
        or not torch.is_autocast_enabled(device)
    ):
        return q, k, v, mask, sinks
    dtype = torch.get_autocast_dtype(device)
    q, k, v = (x.to(dtype) if x.dtype in (*HALF_TYPES, torch.float32) else x for x in (q, k, v))
    # What is added to the logits may be fp32, so it need not be rounded.
    mask, sinks = (
        x.float() if isinstance(x, Tensor) and x.dtype in HALF_TYPES and x.dtype != dtype else x
        for x in (mask, sinks)
    )
    return q, k, v, mask, sinks


def check_mask(name: str, mask: Tensor) -> None:
    """A subclass with its own __torch_function__ may stand for a rule, over unset memory."""
    if type(mask) in PLAIN_TYPES:
        return
    for kind in type(require(name, mask, Tensor)).__mro__:
        if kind is not Tensor and isinstance(
            kind.__dict__.get("__torch_function__"), classmethod | staticmethod
        ):
            raise TypeError(
                f"{name} is a {type(mask).__name__}, whose memory may not hold its values; "
                "expected a plain tensor"
            )


def _new_like(name: str, x: Tensor) -> Tensor:
    if require(name, x, Tensor).is_contiguous():
        return torch.empty_like(x)  # a keyword costs more than asking
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def new_result(q: Tensor, v: Tensor) -> Tensor:
    # Tensors with too few dimensions are left for the library to explain.
    shape, dim = require("q", q, Tensor).shape, require("v", v, Tensor).shape[-1:]
    if q.dtype == _E4M3:
        return q.new_empty(size=(*shape[:-1], *dim), dtype=torch.bfloat16)
    return _new_like("q", q) if shape[-1:] == dim else q.new_empty(size=(*shape[:-1], *dim))


def _split_scale(name: str, given: Scale, x: Tensor) -> tuple[Tensor | None, float | None]:
    """The scale of the operand `name`, as a tensor or else as a number."""
    if given is None or isinstance(given, Tensor):
        return given, None
    if not isinstance(given, int | float | torch.SymFloat):
        raise TypeError(
            f"{name}_scale is of type {type(given).__name__}; expected a number or a tensor"
        )
    if require(name, x, Tensor).dtype != _E4M3:
        raise ValueError(f"{name}_scale is given for a {name} of type {x.dtype}; expected {_E4M3}")
    if not -_FLOAT_MAX <= given <= _FLOAT_MAX:
        raise ValueError(f"{name}_scale is {given}; expected a finite number")
    return None, given


def _scale_fields(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, q_scale: Scale, k_scale: Scale,
    v_scale: Scale,
) -> tuple[float | None, Sequence[Scale]]:  # fmt: skip
    """`scale` times those of q and k that are numbers, and the fields that carry the others."""
    q_scale, q_factor = _split_scale("q", q_scale, q)
    k_scale, k_factor = _split_scale("k", k_scale, k)
    for factor in (q_factor, k_factor):
        if factor is not None:
            # A q with no head dim is left for the library to explain.
            dim = require("q", q, Tensor).shape[-1] if q.dim() and q.shape[-1] else 1
            scale = factor * (dim**-0.5 if scale is None else scale)
    return scale, (q_scale, k_scale, *_split_scale("v", v_scale, v))


def _traced_length(length: int | Tensor) -> int:
    return length.item() if isinstance(length, Tensor) else length  # type: ignore[return-value]


def _new_lse(q: Tensor) -> Tensor:
    # A q with too few dimensions is left for the library to explain.
    shape = require("q", q, Tensor).shape
    return q.new_empty(size=(*shape[:-3], *shape[-2:-1], *shape[-3:-2]), dtype=torch.float32)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **_: Unpack[_Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **_: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **_: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    key_blocks: KeyBlocks | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(mask(softcap(scale * q k^T))) v. A query that sees no key gets 0.

    Args:
        q: fp16 or bf16 [batch, seq_q, heads, dim], which is also the result's type. If k and v are
            float8_e4m3fn, q may be too; the result is then bf16, unless `out` is fp16.
        k, v: [batch, seq_k, kv_heads, dim]; with `block_table`, [pages, page_size, kv_heads, dim].
            They have q's type, or are float8_e4m3fn. v may have a dim of its own, which the result
            then has. For MLA, v is the view k[..., :512] of a k with a dim of 576.
        causal: hide later keys. The last query is aligned with the last key in use.
        scale: 1 / sqrt(dim) by default.
        window: the keys seen to the left and right of a query's own; -1 leaves a side open.
        softcap: if positive, logits become softcap * tanh(logit / softcap).
        sinks: [heads], one more logit per head, which has no value and is part of the lse.
        mask: bool (True shows a key) or additive, broadcast to [batch, heads, seq_q, seq_k].
        kv_lengths: int32 [batch], the keys in use.
        block_table: int32 [batch, max_pages], each sequence's pages in order.
        key_blocks: for block-sparse attention, the blocks of keys that each block of queries sees.
        q_scale, k_scale, v_scale: what an FP8 operand is multiplied by: a number, or an fp32 tensor
            on its device with one element or one for each KV head.
        return_lse: also return each row's log-sum-exp, fp32 [batch, heads, seq_q].
        out: where to write the result.
        variant: a kernel from `variants("attention", device)`; None lets the library choose.
    """
    if _is_any_autocast_enabled():
        q, k, v, mask, sinks = autocast_inputs(q, k, v, mask, sinks)
    if mask is not None:
        check_mask("mask", mask)
    scales: Sequence[Scale] = _UNSCALED
    if q_scale is not None or k_scale is not None or v_scale is not None:
        scale, scales = _scale_fields(q, k, v, scale, q_scale, k_scale, v_scale)
    traced = tracing()
    written = new_result(q, v) if out is None else writable(out, traced)
    lse = _new_lse(q) if return_lse else None
    (OPERATORS if traced else _native).attention(
        q, k, v, written, causal, scale, mask, lse, window, softcap, sinks, kv_lengths, block_table,
        None, None, 0, 0, variant, False,
        *(_DENSE if key_blocks is None else key_block_fields(key_blocks)), *scales,
    )  # fmt: skip
    out = written if out is None else delivered(written, out)
    return out if lse is None else (out, lse)


@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor, max_seqlen_k: int | Tensor, *, return_lse: Literal[False] = ...,
    **_: Unpack[_Options],
) -> Tensor: ...  # fmt: skip
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor, max_seqlen_k: int | Tensor, *, return_lse: Literal[True],
    **_: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor, max_seqlen_k: int | Tensor, *, return_lse: bool,
    **_: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    key_blocks: KeyBlocks | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over sequences packed end to end as [tokens, heads, dim]; lse is [heads, tokens].

    `cu_seqlens_q` and `cu_seqlens_k` are int32 [batch + 1], where each sequence starts. A sequence
    longer than its `max_seqlen` is cut. Rows that belong to no sequence are 0, with an lse of -inf;
    in a given `out` they are not written. With `cu_seqlens_k=None`, k and v are a padded or paged
    cache, as in `attention`.
    """
    if _is_any_autocast_enabled():
        q, k, v, mask, sinks = autocast_inputs(q, k, v, mask, sinks)
    if mask is not None:
        check_mask("mask", mask)
    scales: Sequence[Scale] = _UNSCALED
    if q_scale is not None or k_scale is not None or v_scale is not None:
        scale, scales = _scale_fields(q, k, v, scale, q_scale, k_scale, v_scale)
    traced = tracing()
    written = new_result(q, v) if out is None else writable(out, traced)
    lse = _new_lse(q) if return_lse else None
    if out is not None and written is not out:  # it must keep the rows outside every sequence
        written = OPERATORS._copy(out.detach())
    if out is not None and lse is not None:
        lse.fill_(-torch.inf)
    if cu_seqlens_k is None:
        max_seqlen_k = 0
    if traced:
        max_seqlen_q, max_seqlen_k = _traced_length(max_seqlen_q), _traced_length(max_seqlen_k)
    (OPERATORS if traced else _native).attention(
        q, k, v, written, causal, scale, mask, lse, window, softcap, sinks, kv_lengths, block_table,
        require("cu_seqlens_q", cu_seqlens_q, Tensor), cu_seqlens_k,
        max_seqlen_q, max_seqlen_k, variant, out is None,
        *(_DENSE if key_blocks is None else key_block_fields(key_blocks)), *scales,
    )  # fmt: skip
    out = written if out is None else delivered(written, out)
    return out if lse is None else (out, lse)


def merge_attention(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    out: Tensor | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins up to 32 results over disjoint keys into (out, lse). One at most may have had sinks."""
    outs, lses = tuple(outs), tuple(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} parts and lses {len(lses)}; expected as many, and at least 1"
        )
    traced = tracing()
    written = _new_like("outs[0]", outs[0]) if out is None else writable(out, traced)
    lse = _new_like("lses[0]", lses[0])
    (OPERATORS if traced else _native).attention_merge(outs, lses, written, lse, variant)
    return written if out is None else delivered(written, out), lse
