"""MLA's decode. vLLM writes the latent cache, and runs prefill with a back end of its own."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf

import tilefish

from ._attention import CACHE_TYPES, FP8_CACHES


class TilefishMLABuilder(mla.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = mla.QueryLenSupport.UNIFORM


class TilefishMLA(mla.MLACommonImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if alibi_slopes or sliding_window or logits_soft_cap:
            raise NotImplementedError(
                "Tilefish serves MLA with no ALiBi, window or softcap. Set TILEFISH_VLLM=weights."
            )
        super().__init__(
            num_heads, head_size, scale, num_kv_heads, None, None, kv_cache_dtype, None, *args,
            **kwargs,
        )  # fmt: skip
        self.supports_quant_query_input = False

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        """Each request has as many queries. `cache` is [pages, page_size, 576]."""
        step, keys, scale = attn_metadata.decode, cache.unsqueeze(2), None
        if self.kv_cache_dtype in FP8_CACHES:
            keys, scale = keys.view(torch.float8_e4m3fn), layer._k_scale
        queries = torch.cat(q, -1) if isinstance(q, tuple) else q
        out = tilefish.attention(
            queries.unflatten(0, (len(step.seq_lens), -1)), keys, keys[..., : self.kv_lora_rank],
            causal=True, scale=self.scale, k_scale=scale, v_scale=scale, kv_lengths=step.seq_lens,
            block_table=step.block_table,
        )  # fmt: skip
        return out.flatten(0, 1), None


class TilefishMLABackend(mla.MLACommonBackend):
    supported_kv_cache_dtypes = CACHE_TYPES

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[TilefishMLA]:
        return TilefishMLA

    @staticmethod
    def get_builder_cls() -> type[TilefishMLABuilder]:
        return TilefishMLABuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]
