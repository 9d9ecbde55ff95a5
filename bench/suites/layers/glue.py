"""The steps between a layer's GEMMs and its attention, as two fused Triton kernels.

Both sides of the end-to-end rows run these. `stack.py` has the same steps in plain PyTorch.
"""

import triton
import triton.language as tl
from torch import Tensor

from .stack import EPSILON


@triton.jit  # type: ignore[untyped-decorator]
def _add_norm(  # type: ignore[no-untyped-def]
    residual, update, gain, total, normed, width: tl.constexpr, epsilon: tl.constexpr
):
    columns = tl.arange(0, width)
    at = tl.program_id(0) * width + columns
    x = tl.load(residual + at).to(tl.float32) + tl.load(update + at).to(tl.float32)
    weights = tl.load(gain + columns).to(tl.float32)
    tl.store(total + at, x.to(total.dtype.element_ty))
    y = x * tl.rsqrt(tl.sum(x * x) / width + epsilon) * weights
    tl.store(normed + at, y.to(normed.dtype.element_ty))


def add_norm(residual: Tensor, update: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The sum and its RMS norm, for contiguous rows whose width is a power of two."""
    total, normed = residual.new_empty(residual.shape), residual.new_empty(residual.shape)
    rows, width = residual.shape
    _add_norm[(rows,)](residual, update, gain, total, normed, width, EPSILON, num_warps=8)
    return total, normed


# One program serves one token and `kv_heads` heads: some of q's, or all of k's, or all of v's.
@triton.jit(do_not_specialize=["queries", "start"])  # type: ignore[untyped-decorator]
def _rotate(  # type: ignore[no-untyped-def]
    qkv, cos, sin, q, k, v, queries, start, batch_stride, key_stride, head_stride,
    groups: tl.constexpr, kv_heads: tl.constexpr, half: tl.constexpr,
):  # fmt: skip
    token, part = tl.program_id(0), tl.program_id(1)
    position = start + token % queries
    heads, columns = tl.arange(0, kv_heads)[:, None], tl.arange(0, half)[None, :]
    packed = heads * (2 * half) + columns
    source = qkv + (token * (groups + 2) + part) * (kv_heads * 2 * half) + packed
    low, high = tl.load(source).to(tl.float32), tl.load(source + half).to(tl.float32)
    c, s = tl.load(cos + position * half + columns), tl.load(sin + position * half + columns)
    first = tl.where(part <= groups, low * c - high * s, low).to(q.dtype.element_ty)
    second = tl.where(part <= groups, high * c + low * s, high).to(q.dtype.element_ty)

    in_q = q + (token * groups + part) * (kv_heads * 2 * half) + packed
    cached = token // queries * batch_stride + position * key_stride + heads * head_stride + columns
    if part < groups:
        tl.store(in_q, first)
        tl.store(in_q + half, second)
    elif part == groups:
        tl.store(k + cached, first)
        tl.store(k + cached + half, second)
    else:
        tl.store(v + cached, first)
        tl.store(v + cached + half, second)


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Applies RoPE, writes the new keys and values to the end of the caches, and returns q."""
    batch, keys, kv_heads, dim = k.shape
    queries, groups = len(qkv) // batch, qkv.shape[1] // (kv_heads * dim) - 2
    q = qkv.new_empty(batch, queries, groups * kv_heads, dim)
    _rotate[len(qkv), groups + 2](
        qkv, cos, sin, q, k, v, queries, keys - queries, *k.stride()[:3], groups, kv_heads, dim // 2
    )
    return q
