"""FlashAttention-3 and FlashMLA as vLLM ships them, and upstream FlashAttention-3 from fa3-fwd."""

from functools import partial
from typing import Any

import torch
from harness.problem import FP16, Call, Peers, installed, vllm_ops
from torch import Tensor

from .step import Inputs


def _vllm(x: Inputs, splits: int) -> Call:
    """`splits` bounds the splits of the keys: vLLM gives 32 in graphs, and else 0 for no bound."""
    ops, s = vllm_ops("vllm_flash_attn/_vllm_fa3_C", "_vllm_fa3_C"), x.step
    left, right, dim = s.window - 1, 0 if s.window else -1, s.dim - s.v_dim * s.latent
    one = torch.ones(s.batch, s.kv_heads, device=x.device) if s.fp8 else None
    metadata = ops.get_scheduler_metadata(
        s.batch, max(s.queries), s.capacity, s.heads, s.kv_heads, dim, s.v_dim, x.sets[0][0].dtype,
        x.lengths, x.cu_q, None, None, None, None, s.page or None, 0, s.causal, left, right, False,
        splits, None, 0,
    )  # fmt: skip

    def call(i: int) -> Any:
        (q, k, v), q_v = x.sets[i], None
        if s.latent:
            q_v, q, k = q[..., : s.v_dim], q[..., s.v_dim :], k[..., s.v_dim :]
        return ops.fwd(
            q, k, v, None, None, q_v, x.outs[i], x.cu_q, None if s.page else x.cu_k, None, None,
            x.lengths if s.page else None, max(s.queries), s.capacity, x.table, None, None, None,
            None, None, one, one, one, s.scale, s.causal, left, right, 0.0, True, metadata, splits,
            None, 0, x.sinks, 1, 0, None,
        )[0]  # fmt: skip

    return call


def _upstream(x: Inputs) -> Call:
    fa3, s = installed("fa3_fwd_interface"), x.step
    if s.dense:
        return lambda i: fa3.flash_attn_func(*x.batched(i), causal=s.causal)
    return lambda i: fa3.flash_attn_varlen_func(
        *x.sets[i], x.cu_q, x.cu_k, max(s.queries), max(s.keys), causal=s.causal
    )


def _flashmla(x: Inputs) -> Call:
    ops, s = vllm_ops("_flashmla_C", "_flashmla_C"), x.step

    def call(i: int, *metadata: Tensor | None) -> Any:
        q, k, _ = x.sets[i]
        return ops.dense_decode_fwd(
            q[:, None], k, s.v_dim, x.lengths, x.table, s.scale, False, *metadata, None
        )

    metadata = call(0, None, None)[2:]
    return lambda i: call(i, *metadata)[0]


def contenders(x: Inputs) -> Peers:
    s = x.step
    if s.mask:
        return {}
    bounds = (0, 1, 32) if s.page and sum(s.queries) < 4096 else (1,)
    peers = {f"FlashAttention-3/splits={n}": partial(_vllm, x, n) for n in bounds}
    if not s.page and s.dtype != FP16:  # that wheel has neither
        peers["FlashAttention-3/upstream"] = partial(_upstream, x)
    if s.latent:
        peers["FlashMLA"] = partial(_flashmla, x)
    return peers
