"""The attention function that transformers calls."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from .. import attention
from ._masks import gets_eager_masks

NAME = "tilefish"
PAGED_NAME = f"paged|{NAME}"  # in continuous batching

# Attention gets every keyword that the layers above it did not take. Any other is refused.
_IRRELEVANT = frozenset({
    # What the mask says as well
    "sliding_window", "position_ids", "cache_position", "token_type_ids", "mm_token_type_ids",
    "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx",
    # How to run, and what to return
    "deterministic", "use_cache", "return_dict", "logits_to_keep", "labels", "shift_labels",
    "num_items_in_batch",
    # Inputs of other layers, and what tokenizers give besides
    "input_ids", "inputs_embeds", "position_embeddings", "encoder_outputs", "grid_thw",
    "second_per_grid_ts", "interpolate_pos_encoding", "special_tokens_mask", "offset_mapping",
    "length",
    # For optimised layers
    "tilefish_step", "tilefish_padding",
})  # fmt: skip
_IRRELEVANT_STARTS = ("output_", "decoder_", "pixel_", "image_", "video_", "vision_", "audio_")


def is_irrelevant(name: str, value: object) -> bool:
    # A Cache has given its keys by now. Continuous batching's paged cache has not, and is no Cache.
    return (
        value is None
        or name in _IRRELEVANT
        or name.startswith(_IRRELEVANT_STARTS)
        or isinstance(value, Cache)
    )


def _is_causal(module: nn.Module) -> bool:
    """Where a layer does not say, a missing mask is causal to SDPA, but not to eager attention."""
    if hasattr(module, "is_causal"):
        return bool(module.is_causal)
    return not gets_eager_masks(getattr(module, "config", None))


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _with_selection(mask: Tensor | None, indices: Tensor, keys: int) -> Tensor:
    """Hides all but the keys `indices` [batch, queries, count]. One out of range is no key."""
    if indices.dim() != 3:
        raise NotImplementedError(
            f"indices has shape {list(indices.shape)}; expected [batch, queries, count]"
        )
    indices = indices.long().where((indices >= 0) & (indices < keys), keys)
    chosen = indices.new_zeros(*indices.shape[:2], keys + 1, dtype=torch.bool)
    chosen = chosen.scatter(2, indices, True)[:, None, :, :keys]
    if mask is None:
        return chosen
    return mask & chosen if mask.dtype == torch.bool else mask.where(chosen, -torch.inf)


def refuse_unknown(module: nn.Module, keywords: dict[str, Any]) -> None:
    for name, given in keywords.items():
        if not is_irrelevant(name, given):
            raise NotImplementedError(
                f"{type(module).__name__} was given {name}=, which Tilefish's attention does not "
                "know and which could change the result; use another attn_implementation"
            )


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
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, seq, dim], and gives [batch, seq, heads, dim] and no weights.

    A mask holds everything: causality, padding and the sliding window. transformers leaves it out
    only where no key is padding and the window covers them all.
    """
    refuse_unknown(module, others)
    if dropout:
        raise NotImplementedError(f"dropout is {dropout}; expected 0, so call model.eval()")
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    if not (is_half or torch.is_autocast_enabled(query.device.type)):
        raise NotImplementedError(
            f"query has type {query.dtype}; load the model with dtype=torch.bfloat16 or float16"
        )
    starts = others.get("cu_seq_lens_q")
    if attention_mask is None and starts is not None and len(starts) > 2:
        raise NotImplementedError("cu_seq_lens_q packs several sequences; expected a mask with it")

    queries = query.shape[2]
    causal = False
    if attention_mask is None and queries > 1:
        causal = _is_causal(module) if is_causal is None else is_causal
    if causal:
        # No mask means top-left: any later keys are the empty part of a static cache.
        key, value = key[:, :, :queries], value[:, :, :queries]
    mask = attention_mask if position_bias is None else _with_bias(attention_mask, position_bias)
    if mask is not None:
        mask = mask[..., : key.shape[2]]
    if indices is not None:
        mask = _with_selection(mask, indices, key.shape[2])
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        causal=causal,
        scale=scaling,
        softcap=softcap or 0.0,
        sinks=s_aux,
        mask=mask,
    )
    return out, None
