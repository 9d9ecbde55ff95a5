"""Attention over keys that are sharded across ranks, and a tensor-parallel 4-bit MLP.

Every rank of the group makes the same calls, and gets the same, whole result.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ._attention import attention, merge_attention
from ._gemm import gemm
from ._torch import require
from .nn import GatedMLP, NVFP4GatedMLP

__all__ = ["TensorParallelMLP", "sharded_attention"]

Group: TypeAlias = "dist.ProcessGroup | None"

_MERGE_PARTS = 32  # TLF_MAX_MERGE_PARTS


def _place(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if dist.get_rank(group) < 0:
        raise ValueError(f"group lacks rank {dist.get_rank()}; expected a group of this process")
    return dist.get_rank(group), dist.get_world_size(group)


def _gathered(x: Tensor, group: Group) -> list[Tensor]:
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group)
    return parts


def _later_keys(k: Tensor, lengths: Sequence[int] | None, group: Group) -> int:
    """How many keys the higher ranks hold."""
    rank, ranks = _place(group)
    if lengths is None:
        lengths = torch.cat(_gathered(torch.tensor([k.shape[1]], device=k.device), group)).tolist()
    if len(lengths) != ranks or lengths[rank] != k.shape[1] or min(lengths) < 0:
        raise ValueError(
            f"shard_lengths is {list(lengths)}; expected {ranks} lengths, with {k.shape[1]} for "
            f"rank {rank}"
        )
    return sum(lengths[rank + 1 :])


def _attend_to_shard(
    q: Tensor, k: Tensor, v: Tensor, later: int, window: tuple[int, int], mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Attention over a shard that `later` keys follow. The window is that of the whole sequence.

    The kernel aligns the last query with the shard's last key, which is `later` too early, so the
    window moves right by as much. Its left side cannot pass the query, but the last queries for
    which it would have to are too late to see the shard, and leaving them out realigns the rest.
    """
    (left, right), queries = window, q.shape[1]
    blind = 0 if left == -1 else max(later - left, 0)
    shift = later - blind
    window = (left if left == -1 else left - shift), (right if right == -1 else right + shift)
    seeing = max(queries - blind, 0)
    if mask is not None and mask.dim() > 1 and mask.shape[-2] == queries:
        mask = mask[..., :seeing, :]
    out, lse = attention(q[:, :seeing], k, v, window=window, mask=mask, return_lse=True, **options)
    if blind:
        out = nn.functional.pad(out, (0, 0, 0, 0, 0, queries - seeing))
        lse = nn.functional.pad(lse, (0, queries - seeing), value=-torch.inf)
    return out, lse


def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    shard_lengths: Sequence[int] | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`attention`'s (out, lse) over the keys of all ranks, which follow each other in rank order.

    q and `sinks` are the same on every rank. k, v, `mask`, `kv_lengths` and `block_table` describe
    this rank's shard, which may be of any length, even 0.

    Args:
        causal, window: over the whole sequence. They cannot go with `kv_lengths` or `block_table`.
        shard_lengths: every rank's number of keys. Without it, `causal` and `window` gather them,
            which waits for the device.
    """
    rank, ranks = _place(group)
    for name, x in (("q", q), ("k", k)):
        if require(name, x, Tensor).dim() != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}; expected [batch, seq, heads, dim]")
    if len(window) != 2 or min(window) < -1:
        raise ValueError(f"window is {window}; expected (left, right), each -1 or more")
    window = window[0], 0 if causal else window[1]
    later = 0
    if window != (-1, -1):
        if kv_lengths is not None or block_table is not None:
            raise NotImplementedError("causal or window is given with kv_lengths or block_table")
        later = _later_keys(k, shard_lengths, group)
    out, lse = _attend_to_shard(
        q, k, v, later, window, mask, scale=scale, softcap=softcap, kv_lengths=kv_lengths,
        block_table=block_table, sinks=sinks if rank == ranks - 1 else None,
    )  # fmt: skip
    outs, lses = _gathered(out, group), _gathered(lse, group)
    while len(outs) > 1:
        out, lse = merge_attention(outs[:_MERGE_PARTS], lses[:_MERGE_PARTS])
        outs, lses = [*outs[_MERGE_PARTS:], out], [*lses[_MERGE_PARTS:], lse]
    return out, lse


class TensorParallelMLP(nn.Module):
    """This rank's share of `mlp`, whose intermediate features are dealt out in scale blocks.

    A cut between those changes no weight. The ranks' parts are summed in fp32. Only the share is
    kept, so `mlp` may be on the CPU and the result moved to this rank's GPU.
    """

    def __init__(self, mlp: GatedMLP, group: Group = None) -> None:
        super().__init__()
        rank, ranks = _place(group)
        down = require("mlp", mlp, GatedMLP).down_proj
        size = down._kind._block(down._scheme) or down.in_features
        blocks = -(-down.in_features // size)
        if blocks < ranks:
            raise ValueError(
                f"mlp has {down.in_features} intermediate features; expected at least {size} for "
                f"each of {ranks} ranks"
            )
        first, end = blocks * rank // ranks, blocks * (rank + 1) // ranks
        rows = slice(size * first, size * end)
        kind = NVFP4GatedMLP if isinstance(mlp, NVFP4GatedMLP) else GatedMLP
        gate, up = (
            kind._LINEAR(
                x.matrix.section(rows),
                None if x.bias is None else x.bias[rows],
                precision=x.precision,
            )
            for x in (mlp.gate_proj, mlp.up_proj)
        )
        columns = down.matrix.section(blocks=slice(first, end))
        last = kind._LINEAR(columns, down.bias if rank == 0 else None, precision=down.precision)
        self.group, self.shard = group, kind(gate, up, last, mlp.activation)

    def forward(self, x: Tensor) -> Tensor:
        hidden, down = self.shard.gated(x), self.shard.down_proj
        part = gemm(
            hidden, down.matrix, bias=down.bias, precision=down.precision, out_dtype=torch.float32
        )
        dist.all_reduce(part, group=self.group)
        return part.to(hidden.dtype)
