"""An attention back end: one call for each step, over vLLM's paged cache as it lies."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)

import tilefish

FP8_CACHES = ("fp8", "fp8_e4m3")
CACHE_TYPES = ("auto", "float16", "bfloat16", *FP8_CACHES)


@dataclass
class Step:
    """Views of the engine's buffers, which stay in place, so a captured graph sees each step."""

    tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor


class TilefishBuilder(AttentionMetadataBuilder):
    # The grid and the workspace depend on capacities alone, and vLLM captures a mixed batch with
    # the longest query that it may hold.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        step = common_attn_metadata
        if step.causal is not True:
            raise NotImplementedError(
                "This step is not causal, which Tilefish's back end for vLLM does not serve. "
                "Set TILEFISH_VLLM=weights."
            )
        return Step(
            step.num_actual_tokens, step.max_query_len, step.query_start_loc, step.seq_lens,
            step.block_table_tensor,
        )  # fmt: skip


class TilefishAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None:
            raise NotImplementedError("Tilefish has no ALiBi. Set TILEFISH_VLLM=weights.")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.softcap, self.sinks = float(scale), float(logits_soft_cap or 0), sinks
        self.window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.kv_cache_dtype = kv_cache_dtype

    def _pages(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """[pages, kv_heads, page_size, 2 dim] as K and V, [pages, page_size, kv_heads, dim]."""
        if self.kv_cache_dtype in FP8_CACHES:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
        return kv_cache.transpose(1, 2).chunk(2, -1)

    def _scales(self, layer: Any) -> dict[str, Any]:
        is_fp8 = self.kv_cache_dtype in FP8_CACHES
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if is_fp8 else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        (k, v), tokens = self._pages(kv_cache), len(slot_mapping)  # the keys may be padded
        tilefish.kv_append(key[:tokens], value[:tokens], k, v, slot_mapping, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Tilefish's attention does not quantise its output")
        if (step := attn_metadata) is None:  # the run that measures memory
            return output.zero_()
        k, v = self._pages(kv_cache)
        tilefish.attention_varlen(
            query[: step.tokens], k, v, step.query_start_loc, None, step.max_query_len, 0,
            causal=True, scale=self.scale, window=self.window, softcap=self.softcap,
            sinks=self.sinks, kv_lengths=step.seq_lens, block_table=step.block_table,
            out=output[: step.tokens], **self._scales(layer),
        )  # fmt: skip
        return output


class TilefishBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes = CACHE_TYPES

    @staticmethod
    def get_name() -> str:
        # A name of our own would kill a spawned engine, which unpickles its config before it
        # loads plug-ins.
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[TilefishAttention]:
        return TilefishAttention

    @staticmethod
    def get_builder_cls() -> type[TilefishBuilder]:
        return TilefishBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= 512

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


_SERVED_ARGUMENTS = {
    "self", "num_heads", "head_size", "scale", "num_kv_heads", "cache_config", "quant_config",
    "logits_soft_cap", "per_layer_sliding_window", "prefix", "attn_type",
    "kv_sharing_target_layer_name", "attn_backend", "sinks",
}  # fmt: skip


def unserved_arguments(arguments: dict[str, Any]) -> list[str]:
    """Those of an `Attention` layer's that rule us out, and that vLLM's selector does not see."""
    given = {name for name, x in arguments.items() if x is not None and x is not False}
    if arguments.get("head_size_v") == arguments["head_size"]:
        given.remove("head_size_v")
    return sorted(given - _SERVED_ARGUMENTS)


def refusal(backend: Any, request: Any) -> str | None:
    """Why one of our back ends cannot serve a layer with this `AttentionSelectorConfig`."""
    served = [None, "auto", str(request.dtype).removeprefix("torch.")]
    if request.head_size % 16 == 0:
        served += FP8_CACHES
    if request.kv_cache_dtype not in served:
        return f"a cache in {request.kv_cache_dtype} with heads of {request.head_size}"
    reasons = backend.validate_configuration(device_capability=None, **request._asdict())
    return ", ".join(reasons) or None
