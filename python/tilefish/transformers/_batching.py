"""Continuous batching, on the versions of transformers that let an attention function manage it."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import attention_varlen, kv_append
from ._attention import NAME, PAGED_NAME, refuse_unknown

# Later versions update the cache themselves, and take only SDPA, eager and FlashAttention.
HAS_HOOK = (
    "paged|sdpa" in ALL_ATTENTION_FUNCTIONS
    and "read_index" in inspect.signature(PagedAttentionCache.update).parameters
)


def paged_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *,
    cache: Any, cu_seq_lens_q: Tensor, cu_seq_lens_k: Any, max_seqlen_q: int, max_seqlen_k: Any,
    read_index: list[Tensor], write_index: list[Tensor], scaling: float | None = None,
    softcap: float | None = None, s_aux: Tensor | None = None, dropout: float = 0.0,
    logits_indices: Any = None, logits_processor_args: Any = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Takes the packed tokens of all requests, as [1, heads, tokens, dim]."""
    refuse_unknown(module, others | {"attention_mask": attention_mask, "dropout": dropout or None})
    window = cache.sliding_windows[module.layer_idx]  # 1 stands for none
    if isinstance(cu_seq_lens_k, dict):
        kind = "full_attention" if window == 1 else "sliding_attention"
        cu_seq_lens_k, max_seqlen_k = cu_seq_lens_k[kind], max_seqlen_k[kind]
    group, index = cache.layer_index_to_group_indices[module.layer_idx]
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    starts, reads, table = cu_seq_lens_k.int(), read_index[group], None
    if window == 1 and len(reads):
        pools, size = (cache.key_cache[index], cache.value_cache[index]), cache.block_size
        kv_append(k, v, *pools, write_index[group])
        k, v = (pool.unflatten(0, (-1, size)) for pool in pools)
        # We are told each key's slot, and every size-th key starts a page.
        firsts = starts[:-1, None] + torch.arange(0, max_seqlen_k, size, device=q.device)
        table = (reads[firsts.clamp(max=len(reads) - 1)] // size).int()
    else:  # no request has a past, or a window's keys lie in a ring that this step overwrites
        k, v = cache.update(key, value, module.layer_idx, read_index, write_index)
    out = attention_varlen(
        q, k, v, cu_seq_lens_q.int(), starts, max_seqlen_q, max_seqlen_k, causal=True,
        scale=scaling, window=(-1, -1) if window == 1 else (window - 1, 0), softcap=softcap or 0.0,
        sinks=s_aux, block_table=table,
    )  # fmt: skip
    return out[None], None


def keeping_ours(switch: Callable[..., None]) -> Callable[..., None]:
    """Wraps the method that picks the attention for batching, which prefers FlashAttention."""

    @wraps(switch)
    def wrapper(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        is_ours = model.config._attn_implementation == NAME
        if is_ours and HAS_HOOK:
            model.set_attn_implementation(PAGED_NAME)
            manager._original_attn_impl = NAME  # which it restores when it stops
            return
        try:
            switch(manager, model, *args, **kwargs)
        except ValueError as error:
            if not is_ours:
                raise
            raise NotImplementedError(
                f"transformers {transformers.__version__} has no hook for Tilefish's attention in "
                "continuous batching; use transformers 5.17, or call "
                "model.set_attn_implementation('sdpa'), which keeps the 4-bit layers"
            ) from error

    return wrapper
