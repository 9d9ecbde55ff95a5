"""The attention function that transformers calls, with the masks that it makes for SDPA."""

from typing import Any

import torch
from torch import Tensor, nn

from .._attention import attention
from .._torch import HALF_TYPES

NAME = "tilefish"


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, seq, dim], and gives [batch, seq, heads, dim] and no weights.

    A mask holds everything: causality, padding and the sliding window. transformers leaves it out
    only where no key is padding and the window covers them all.
    """
    if dropout:
        raise NotImplementedError(f"dropout is {dropout}; expected 0, so call model.eval()")
    if query.dtype not in HALF_TYPES:
        raise NotImplementedError(
            f"query has type {query.dtype}; load the model with dtype=torch.bfloat16 or float16"
        )
    starts = others.get("cu_seq_lens_q")
    if attention_mask is None and starts is not None and len(starts) > 2:
        raise NotImplementedError("cu_seq_lens_q packs several sequences; expected a mask with it")

    queries = query.shape[2]
    causal = False
    if attention_mask is None and queries > 1:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if causal:
        # No mask means top-left: any later keys are the empty part of a static cache.
        key, value = key[:, :, :queries], value[:, :, :queries]
    mask = attention_mask if position_bias is None else _with_bias(attention_mask, position_bias)
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        causal=causal,
        scale=scaling,
        softcap=softcap or 0.0,
        sinks=s_aux,
        mask=None if mask is None else mask[..., : key.shape[2]],
    )
    return out, None
