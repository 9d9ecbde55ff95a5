"""FlashInfer's kernels, each on the steps where it is the best peer or near it.

Plans are made outside the graph, as an engine makes one in each step for all layers.
"""

from collections.abc import Callable
from functools import partial

import torch
from harness.problem import FP16, Call, Peers, installed
from torch import Tensor

from .step import Inputs, offsets


def _workspace(x: Inputs) -> Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device=x.device)


def _page_lists(x: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer's form of a block table. It plans on the host, so the lengths stay there."""
    last = [(k - 1) % x.step.page + 1 for k in x.step.keys]
    on_host = partial(torch.tensor, dtype=torch.int32)
    return on_host(offsets(x.page_counts)), x.pages, on_host(last)


def _decode(x: Inputs, split_keys: int | None = None) -> Call:
    s = x.step
    wrapper = installed("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
        _workspace(x), "NHD", False, True, None, None, None, backend="fa2"
    )
    wrapper.plan(
        *_page_lists(x), s.heads, s.kv_heads, s.dim, s.page, q_data_type=s.dtype,
        kv_data_type=x.sets[0][1].dtype, fixed_split_size=split_keys and split_keys // s.page,
    )  # fmt: skip
    return lambda i: wrapper.run(x.sets[i][0], x.sets[i][1:], out=x.outs[i])


def _paged(x: Inputs) -> Call:
    fi, s = installed("flashinfer"), x.step
    if s.window:
        wrapper = fi.BatchAttentionWithAttentionSinkWrapper(
            _workspace(x), backend="fa2", head_dim_qk=s.dim, head_dim_vo=s.dim,
            window_left=s.window - 1,
        )  # fmt: skip
    else:
        wrapper = fi.BatchPrefillWithPagedKVCacheWrapper(_workspace(x), backend="fa2")
    more = () if x.sinks is None else (x.sinks.float(), s.scale)
    wrapper.plan(
        x.cu_q.cpu(), *_page_lists(x), s.heads, s.kv_heads, s.dim, s.page, causal=True,
        window_left=s.window - 1, q_data_type=s.dtype,
    )  # fmt: skip
    return lambda i: wrapper.run(x.sets[i][0], x.sets[i][1:], *more, out=x.outs[i])


def _ragged(x: Inputs) -> Call:
    fi, s, lists = installed("flashinfer"), x.step, (x.cu_q.cpu(), x.cu_k.cpu())
    wrapper = fi.BatchPrefillWithRaggedKVCacheWrapper(_workspace(x), backend="fa3")
    wrapper.plan(*lists, s.heads, s.kv_heads, s.dim, causal=s.causal, q_data_type=s.dtype)
    return lambda i: wrapper.run(*x.sets[i], out=x.outs[i])


def _persistent(x: Inputs) -> Call:
    s, wrapper = x.step, installed("flashinfer").BatchAttention()
    lists = x.cu_q.cpu(), *_page_lists(x)[:2], x.lengths.cpu()
    wrapper.plan(*lists, s.heads, s.kv_heads, s.dim, s.dim, s.page, causal=True)
    return lambda i: wrapper.run(x.sets[i][0], x.sets[i][1:], out=x.outs[i])[0]


def _xqa(x: Inputs) -> Call:
    """TensorRT-LLM's decode kernel."""
    fi, s, scratch, q = installed("flashinfer"), x.step, _workspace(x), x.wide_queries()
    return lambda i: fi.decode.xqa_batch_decode_with_kv_cache(
        q[i], x.sets[i][1:], scratch, x.table, x.lengths, s.capacity, s.scale, window_left=-1,
        out=x.outs[i], sinks=None, q_len_per_req=1, mask=None,
    )  # fmt: skip


def _mla(x: Inputs) -> Call:
    fi, s = installed("flashinfer"), x.step
    wrapper = fi.mla.BatchMLAPagedAttentionWrapper(_workspace(x), backend="fa3")
    wrapper.plan(
        x.cu_q, _page_lists(x)[0].to(x.device), x.pages, x.lengths, s.heads, s.v_dim,
        s.dim - s.v_dim, s.page, False, s.scale, s.dtype, s.dtype,
    )  # fmt: skip

    def parts(t: Tensor) -> tuple[Tensor, Tensor]:
        return t[..., : s.v_dim], t[..., s.v_dim :]

    return lambda i: wrapper.run(*parts(x.sets[i][0]), *parts(x.sets[i][1][:, :, 0]), out=x.outs[i])


def contenders(x: Inputs) -> Peers:
    s = x.step
    if s.mask or s.dtype == FP16:
        return {}
    plain = not (s.fp8 or s.latent or s.window)
    kernels: dict[str, tuple[object, Callable[[Inputs], Call]]] = {
        "mla": (s.latent, _mla),
        "fa3": (plain and not s.page and s.dim == 128, _ragged),
        "decode": (plain and s.decode, _decode),
        "decode, splits of 1k": (
            plain and s.decode and len(set(s.keys)) > 1,
            partial(_decode, split_keys=1024),
        ),
        "fa2": (s.window or (plain and 1 < max(s.queries) <= 8), _paged),
        "xqa": (s.decode and s.page == 16 and s.dim == 128 and not s.window, _xqa),
        "persistent": (plain and s.page and s.dim == 128 and min(s.queries) <= 8, _persistent),
    }
    return {f"FlashInfer/{name}": partial(run, x) for name, (fits, run) in kernels.items() if fits}
