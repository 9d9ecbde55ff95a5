"""Attention over padded, paged and packed batches, and PyTorch's form of it.

These functions allocate results and leave the checks to the library, to keep an eager call cheap.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from . import _native
from ._ops import calls, tracing
from ._torch import HALF_TYPES, overwritten, require


class _Options(TypedDict, total=False):
    causal: bool
    scale: float | None
    window: tuple[int, int]
    softcap: float
    sinks: Tensor | None
    mask: Tensor | None
    kv_lengths: Tensor | None
    block_table: Tensor | None
    out: Tensor | None
    variant: str | None


def _output(name: str, like: Tensor, out: Tensor | None) -> Tensor:
    if out is not None:
        return overwritten(out)
    return torch.empty_like(require(name, like, Tensor), memory_format=torch.contiguous_format)


def _new_lse(q: Tensor) -> Tensor:
    # A q with too few dimensions is left for the library to explain.
    shape = require("q", q, Tensor).shape
    return q.new_empty((*shape[:-3], *shape[-2:-1], *shape[-3:-2]), dtype=torch.float32)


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
    return_lse: bool = False,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(mask(softcap(scale * q k^T))) v. A query that sees no key gets 0.

    Args:
        q: fp16 or bf16 [batch, seq_q, heads, dim].
        k, v: [batch, seq_k, kv_heads, dim]; with `block_table`, [pages, page_size, kv_heads, dim].
        causal: hide later keys. The last query is aligned with the last key in use.
        scale: 1 / sqrt(dim) by default.
        window: the keys seen to the left and right of a query's own; -1 leaves a side open.
        softcap: if positive, logits become softcap * tanh(logit / softcap).
        sinks: [heads], one more logit per head, which has no value and is part of the lse.
        mask: bool (True shows a key) or additive, broadcast to [batch, heads, seq_q, seq_k].
        kv_lengths: int32 [batch], the keys in use.
        block_table: int32 [batch, max_pages], each sequence's pages in order.
        return_lse: also return each row's log-sum-exp, fp32 [batch, heads, seq_q].
        out: where to write the result, shaped as q.
        variant: a kernel from `variants("attention", device)`; None lets the library choose.
    """
    out = _output("q", q, out)
    lse = _new_lse(q) if return_lse else None
    calls().attention(
        q, k, v, out, causal, scale, mask, lse, window, softcap, sinks, kv_lengths, block_table,
        None, None, 0, 0, variant,
    )  # fmt: skip
    return out if lse is None else (out, lse)


@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, *, return_lse: Literal[False] = ...,
    **_: Unpack[_Options],
) -> Tensor: ...  # fmt: skip
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, *, return_lse: Literal[True], **_: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, *, return_lse: bool, **_: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over sequences packed end to end as [tokens, heads, dim]; lse is [heads, tokens].

    `cu_seqlens_q` and `cu_seqlens_k` are int32 [batch + 1], where each sequence starts. A sequence
    longer than its `max_seqlen` is cut, and rows that belong to no sequence are not written. With
    `cu_seqlens_k=None`, k and v are a padded or paged cache, as in `attention`.
    """
    out = _output("q", q, out)
    lse = _new_lse(q) if return_lse else None
    calls().attention(
        q, k, v, out, causal, scale, mask, lse, window, softcap, sinks, kv_lengths, block_table,
        require("cu_seqlens_q", cu_seqlens_q, Tensor), cu_seqlens_k,
        max_seqlen_q, 0 if cu_seqlens_k is None else max_seqlen_k, variant,
    )  # fmt: skip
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
    out = _output("outs[0]", outs[0], out)
    lse = _output("lses[0]", lses[0], None)
    calls().attention_merge(outs, lses, out, lse, variant)
    return out, lse


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    variant: str | None = None,
) -> Tensor:
    """PyTorch's function of this name: [..., heads, seq, dim], and causal aligned top-left.

    It raises NotImplementedError for dropout, gradients, types other than fp16 and bf16, and values
    whose head dim is not the keys'.
    """
    # The usual call needs no reshaping, and looking at the shapes would be a fifth of its cost.
    # Whatever the library refuses is done, or explained, below.
    if attn_mask is None and dropout_p == 0 and not tracing():
        try:
            if enable_gqa or query.size(1) == key.size(1):
                out = torch.empty_like(query)
                _native.sdpa(query, key, value, out, is_causal, scale, None, variant, False)
                return out
        except (AttributeError, IndexError, TypeError, ValueError, NotImplementedError):
            pass

    q_shape = require("query", query, Tensor).shape
    k_shape = require("key", key, Tensor).shape
    v_shape = require("value", value, Tensor).shape
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}; expected 0, as there is no dropout")
    if query.dtype not in HALF_TYPES:
        raise NotImplementedError(f"query has type {query.dtype}; expected float16 or bfloat16")
    if is_causal and attn_mask is not None:
        raise ValueError("attn_mask is given with is_causal; expected at most one of them")

    batch = None
    if not (
        len(q_shape) == len(k_shape) == 4
        and k_shape == v_shape
        and q_shape[0] == k_shape[0]
        and (enable_gqa or q_shape[1] == k_shape[1])
    ):
        batch = _common_batch(query, key, value, enable_gqa)
        # Keys with one head, or grouped ones, stay as they are: the kernels share them.
        kv_heads = max(x.shape[-3] if x.dim() > 2 else 1 for x in (key, value))
        query = _four_dims(query, batch)
        key, value = (_four_dims(x, (*batch[:-1], kv_heads)) for x in (key, value))
        if attn_mask is not None and require("attn_mask", attn_mask, Tensor).dim() > 3:
            _broadcast("attn_mask", attn_mask.shape[:-2], batch, grow=False)
            attn_mask = _four_dims(attn_mask, (*batch[:-1], attn_mask.shape[-3]))

    out = torch.empty_like(query)
    calls().sdpa(query, key, value, out, is_causal, scale, attn_mask, variant, False)
    return out if batch is None else out.reshape(*batch, *out.shape[-2:])


def _broadcast(name: str, own: Sequence[int], batch: Sequence[int], grow: bool) -> tuple[int, ...]:
    pairs = list(zip_longest(reversed(own), reversed(batch), fillvalue=1))[::-1]
    joined = tuple(theirs if mine == 1 else mine for mine, theirs in pairs)
    clash = any(1 not in pair and pair[0] != pair[1] for pair in pairs)
    if clash or (not grow and joined != batch):
        raise ValueError(
            f"{name} has batch and head sizes {list(own)}; expected them to broadcast to "
            f"{list(batch)} (grouped heads need enable_gqa=True)"
        )
    return joined


def _common_batch(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[int, ...]:
    """The result's sizes before [seq, dim], by PyTorch's rules."""
    batch = tuple(query.shape[:-2])
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.dim() < 2:
            raise ValueError(f"{name} has shape {list(x.shape)}; expected [..., seq, dim]")
        own = x.shape[:-2]
        batch = _broadcast(name, (*own[:-1], 1) if grouped and own else own, batch, grow=True)
    if value.shape[-1] != key.shape[-1]:
        raise NotImplementedError(
            f"value has head dim {value.shape[-1]}; expected key's, {key.shape[-1]}"
        )
    heads = [x.shape[-3] for x in (key, value) if x.dim() > 2 and x.shape[-3] != 1]
    if len(set(heads)) > 1:
        raise NotImplementedError(f"value has {heads[1]} heads; expected key's {heads[0]}")
    return batch


def _four_dims(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Broadcasts x to [*batch, m, n] and joins the sizes before the heads into one."""
    outer, heads = batch[:-1], batch[-1] if batch else 1
    return x.expand(*outer, heads, -1, -1).reshape(math.prod(outer), heads, *x.shape[-2:])
