"""PyTorch's scaled_dot_product_attention: its layout, its broadcasting and its causal biases."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from . import _native
from ._attention import autocast_inputs, check_mask
from ._ops import OPERATORS, tracing
from ._torch import HALF_TYPES, PLAIN_TYPES, require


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

    It raises NotImplementedError for dropout, gradients, types other than fp16 and bf16 outside
    autocast, and values whose head dim is not the keys'.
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
    if is_causal and attn_mask is not None:
        raise ValueError("attn_mask is given with is_causal; expected at most one of them")
    bottom_right = False
    if attn_mask is not None and type(attn_mask) not in PLAIN_TYPES:
        # Importing this takes seconds, unless the caller has.
        from torch.nn.attention.bias import CausalBias, CausalVariant

        if isinstance(attn_mask, CausalBias):
            sizes = attn_mask.seq_len_q, attn_mask.seq_len_kv
            if sizes != (*q_shape[-2:-1], *k_shape[-2:-1]):
                raise ValueError(
                    f"attn_mask is causal over {sizes[0]} queries and {sizes[1]} keys; expected "
                    f"those of query {list(q_shape)} and key {list(k_shape)}"
                )
            bottom_right = attn_mask.variant == CausalVariant.LOWER_RIGHT
            attn_mask, is_causal = None, True
        else:
            check_mask("attn_mask", attn_mask)
    if _is_any_autocast_enabled():  # only now, since torch.compile 2.5 cannot ask a bias its type
        query, key, value, attn_mask, _ = autocast_inputs(query, key, value, attn_mask, None)
    if query.dtype not in HALF_TYPES:
        raise NotImplementedError(f"query has type {query.dtype}; expected float16 or bfloat16")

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
    (OPERATORS if tracing() else _native).sdpa(
        query, key, value, out, is_causal, scale, attn_mask, variant, bottom_right
    )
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
