"""Small Triton kernels that the peers need around their products."""

import torch
import triton
import triton.language as tl
from harness.problem import FP8
from torch import Tensor

_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _silu_mul(x, out, n, block: tl.constexpr):  # type: ignore[no-untyped-def]
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    gate = tl.load(x + 2 * n * row + at, at < n).to(tl.float32)
    up = tl.load(x + 2 * n * row + n + at, at < n).to(tl.float32)
    tl.store(out + n * row + at, gate * tl.sigmoid(gate) * up, at < n)


def silu_mul(x: Tensor) -> Tensor:
    """silu(x[:, :N]) * x[:, N:], for a contiguous x [M, 2 N]."""
    out = x.new_empty(len(x), x.shape[1] // 2)
    _silu_mul[len(x), triton.cdiv(out.shape[1], _BLOCK)](x, out, out.shape[1], _BLOCK)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _to_fp8(x, out, n, factor, block: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + at, (tl.load(x + at, at < n).to(tl.float32) * factor).to(tl.float8e4nv), at < n)


def to_fp8(x: Tensor, factor: float) -> Tensor:
    out = torch.empty_like(x, dtype=FP8)
    _to_fp8[(triton.cdiv(x.numel(), _BLOCK),)](x, out, x.numel(), factor, _BLOCK)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _weighted_sum(  # type: ignore[no-untyped-def]
    rows, ids, weights, out, n, local, top: tl.constexpr, block: tl.constexpr
):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for j in tl.static_range(top):
        slot = token * top + j
        width = tl.where(tl.load(ids + slot) < local, n, 0)
        row = tl.load(rows + slot * n + at, at < width, other=0)
        total += row.to(tl.float32) * tl.load(weights + slot)
    tl.store(out + token * n + at, total, at < n)


def weighted_sum(rows: Tensor, ids: Tensor, weights: Tensor, local: int) -> Tensor:
    """Sums each token's rows, but for those of experts from `local` on."""
    out = rows.new_empty(len(ids), rows.shape[1])
    grid = len(ids), triton.cdiv(out.shape[1], _BLOCK)
    _weighted_sum[grid](rows, ids, weights, out, out.shape[1], local, ids.shape[1], _BLOCK)
    return out
