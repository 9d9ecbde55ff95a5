"""The operators in plain fp64 PyTorch, random inputs for them, and the tests' error bounds.

Everything here runs on its inputs' device.
"""

import math
import re
from pathlib import Path

import torch

import tilefish

BF16 = torch.bfloat16
NAN = float("nan")
INF = float("inf")


def randn(device, dtype, *shape):
    return torch.randn(shape, device=device, dtype=dtype)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def captured(function):
    """A graph of `function`, and its result. torch.cuda.graph() would first collect garbage."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            result = function()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph, result


def examples(page):
    """The Python examples of a page of docs/."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    found = re.findall(r"```python\n(.*?)```", text, re.S)
    assert found
    return found


def assert_within(got, want, bound):
    """Every element lies within `bound` of `want`. NaN never does."""
    assert got.shape == want.shape
    error = (got.double() - want).abs()
    misses = ~(error <= bound)
    assert not misses.any(), (
        f"{int(misses.sum())} of {misses.numel()} elements miss, the first at "
        f"{misses.nonzero()[0].tolist()}; the largest error is {error.max().item():.3g}"
    )


def assert_product(got, want, magnitude):
    """Allows one rounding of the output, and fp32's errors on the sum of magnitudes."""
    info = torch.finfo(got.dtype)
    assert_within(got, want, info.eps * (want.abs() / 2 + info.tiny) + 4e-6 * magnitude)


# Attention


def qkv(device, dtype, batch=2, seq_q=70, seq_k=150, heads=4, kv_heads=2, dim=64):
    q = randn(device, dtype, batch, seq_q, heads, dim)
    k, v = randn(device, dtype, 2, batch, seq_k, kv_heads, dim)
    return q, k, v


def attention(
    q, k, v, *, causal=False, scale=None, window=(-1, -1), softcap=0.0, sinks=None, mask=None,
    kv_lengths=None, top_left=False, work=torch.float64,
):  # fmt: skip
    """(out, lse), computed in the type `work`."""
    batch, seq_q, heads, dim = q.shape
    seq_k = k.shape[1]
    keys = torch.arange(seq_k, device=q.device)
    lengths = keys.new_full((batch,), seq_k) if kv_lengths is None else kv_lengths.clamp(0, seq_k)
    lengths = lengths.view(batch, 1, 1, 1)
    visible = keys < lengths
    q, k, v = (x.to(work).transpose(1, 2) for x in (q, k, v))
    k, v = (x.where(visible.mT, 0).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))

    logits = q @ k.mT * (dim**-0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    position = torch.arange(seq_q, device=q.device)[:, None] + (0 if top_left else lengths - seq_q)
    if causal:
        visible = visible & (keys <= position)
    if window[0] >= 0:
        visible = visible & (keys >= position - window[0])
    if window[1] >= 0:
        visible = visible & (keys <= position + window[1])
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        logits = logits + mask.to(work)

    sinks = q.new_full((heads,), -INF) if sinks is None else sinks.to(work)
    sinks = sinks.view(heads, 1, 1).expand(batch, heads, seq_q, 1)
    logits = torch.cat([logits.where(visible, -INF), sinks], -1)
    weights = logits.softmax(-1).nan_to_num(0)
    return (weights[..., :seq_k] @ v).transpose(1, 2), logits.logsumexp(-1)


def assert_attention(out, want, lse=None, want_lse=None):
    """For standard-normal values: the roundings of the weights and of the output."""
    eps = torch.finfo(out.dtype).eps
    assert_within(out, want, eps * (1.5 + want.abs()))
    if lse is not None:
        assert lse.dtype == torch.float32
        assert torch.equal(lse == -INF, want_lse == -INF)
        assert_within(lse.clamp(min=-1e9), want_lse.clamp(min=-1e9), 2e-3)


def check_attention(q, k, v, variant=None, **options):
    out, lse = tilefish.attention(q, k, v, return_lse=True, variant=variant, **options)
    want, want_lse = attention(q, k, v, **options)
    assert out.dtype == q.dtype
    assert_attention(out, want, lse, want_lse)
    return out, lse


def paged(k, v, page_size):
    """k and v in shuffled pages, among unused pages of NaN, and their block table."""
    batch, seq_k = k.shape[:2]
    used = batch * seq_k // page_size
    table = torch.randperm(used + 2)[:used].to(k.device)
    pools = k.new_full((2, used + 2, page_size, *k.shape[2:]), NAN)
    pools[:, table] = torch.stack([k, v]).view(2, used, page_size, *k.shape[2:])
    return pools[0], pools[1], table.view(batch, -1).int()


# 4-bit matrices

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E2M1 = torch.tensor(MAGNITUDES + [-float(x) for x in MAGNITUDES], dtype=torch.float64)
E4M3 = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).double()


def random_bytes(device, *shape, low=0, high=256):
    return torch.randint(low, high, shape, device=device, dtype=torch.uint8)


def nibbles(data):
    return torch.stack([data.int() & 15, data.int() >> 4], -1).flatten(-2)


def _scaled(values, global_scale):
    global_scale = torch.as_tensor(global_scale, dtype=torch.float32).to(values.device).double()
    if global_scale.numel() > 1:
        global_scale = global_scale.view(*values.shape[:-2], 1, 1)
    return values * global_scale


def decode(data, scales, global_scale=1.0):
    """fp64 values from NVFP4's plain layout."""
    scales = E4M3.to(data.device)[scales.int()].repeat_interleave(16, -1)
    return _scaled(E2M1.to(data.device)[nibbles(data)] * scales, global_scale)


def values_of(x):
    """fp64 values from the plain layout of any format."""
    if x.format == "nvfp4":
        return decode(x.data, x.scales, x.global_scale)
    codes, k = nibbles(x.data), x.shape[-1]
    if x.format == "mxfp4":
        scales = (x.scales.double() - 127).exp2().where(x.scales < 255, NAN)
        values = E2M1.to(x.device)[codes] * scales.repeat_interleave(32, -1)
    else:
        group = torch.arange(k, device=x.device) // (x.group_size or k)
        zeros = 8 if x.zeros is None else x.zeros.int()[..., group]
        values = (codes - zeros) * x.scales.double()[..., group]
    return _scaled(values, x.global_scale)


def blocked(scales):
    """Plain scales [..., rows, K/16] in cuBLAS's tiles, as [..., bytes]."""
    rows, blocks = scales.shape[-2:]
    r, j = torch.arange(rows)[:, None], torch.arange(blocks)
    across, down = math.ceil(blocks / 4), math.ceil(rows / 128)
    offsets = (r // 128 * across + j // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + j % 4
    tiles = scales.new_zeros(*scales.shape[:-2], down * across * 512)
    tiles[..., offsets.flatten().to(scales.device)] = scales.flatten(-2)
    return tiles


def random_nvfp4(device, *shape, global_scale=0.25, layout="plain"):
    """An NVFP4 with every code and scales from 1/16 to 2, and its values in fp64."""
    data = random_bytes(device, *shape[:-1], shape[-1] // 2)
    scales = random_bytes(device, *shape[:-1], shape[-1] // 16, low=0x18, high=0x41)
    if layout == "blocked":
        x = tilefish.NVFP4(data, blocked(scales), global_scale, scale_layout="blocked")
    else:
        x = tilefish.NVFP4(data, scales, global_scale)
    return x.prepack() if layout == "prepacked" else x, decode(data, scales, global_scale)


# The format, and `quantize`'s options.
SCHEMES = {
    "nvfp4": ("nvfp4", {}),
    "mxfp4": ("mxfp4", {}),
    "int4": ("int4", {}),
    "int4-32-zeros": ("int4", {"group_size": 32, "zero_points": True, "scale_dtype": BF16}),
    "int4-64": ("int4", {"group_size": 64, "scale_dtype": BF16}),
    "int4-row-zeros": ("int4", {"group_size": None, "zero_points": True}),
}


def random_plain(scheme, device, *shape, global_scale=0.25):
    """A matrix with every code. INT4's scales have 4 bits, so bf16 holds each weight exactly."""
    (name, options), (*rows, k) = SCHEMES[scheme], shape
    if name == "nvfp4":
        return random_nvfp4(device, *shape, global_scale=global_scale)[0]
    data = random_bytes(device, *rows, k // 2)
    if name == "mxfp4":
        scales = random_bytes(device, *rows, k // 32, low=123, high=129)
        return tilefish.MXFP4(data, scales, global_scale)
    size = options.get("group_size", 128)
    groups = (*rows, math.ceil(k / (size or k)))
    scales = (random_bytes(device, *groups, low=1, high=16) - 7.0).where(
        torch.rand(groups, device=device) < 0.9, 15
    )
    scales = (scales / 16).to(options.get("scale_dtype", torch.float16))
    zeros = random_bytes(device, *groups, high=16) if options.get("zero_points") else None
    return tilefish.INT4(data, scales, global_scale, zeros=zeros, group_size=size)


def random_weight(scheme, device, *shape, global_scale=0.25):
    """A prepack, and its values in fp64."""
    x = random_plain(scheme, device, *shape, global_scale=global_scale)
    return x.prepack(), values_of(x)


def e4m3(x):
    return x.float().to(torch.float8_e4m3fn).double()


def rows_in_fp8(a):
    """The division is in fp64, since on a GPU PyTorch's fp32 one is inexact and would flip ties."""
    scale = (a.double().abs().amax(-1, keepdim=True) / 448).float().clamp(min=2.0**-126)
    return e4m3(a.float() * (1 / scale)) * scale


def weights_in_fp8(x):
    """The values that the FP8 kernels take for a plain NVFP4 or MXFP4 matrix."""
    values = values_of(type(x)(x.data, x.scales))
    unit = 6 if x.format == "nvfp4" else (x.scales.double().amax(-1, keepdim=True) - 133).exp2()
    return _scaled(e4m3(values / unit) * unit, x.global_scale)


def product(a, b, bias=None):
    """a @ b.T + bias and the same over magnitudes."""
    a, b = a.double(), b.double()
    bias = 0 if bias is None else bias.double()
    return a @ b.mT + bias, a.abs() @ b.abs().mT + abs(bias)


def activated(gate, size, activation):
    """The activation, and how far its sum's magnitudes can move it."""
    if activation == "relu_squared":
        return gate.relu().square(), 2 * (gate.abs() + 1e-5 * size) * size
    if isinstance(activation, tilefish.ClampedSiLU):
        gate = gate.clamp(max=activation.limit)
        return gate * torch.sigmoid(activation.slope * gate), 1.2 * size
    cubic = math.sqrt(8 / math.pi) * (gate + 0.044715 * gate * gate * gate)
    return gate * torch.sigmoid(gate if activation == "silu" else cubic), 1.2 * size


def gated(a, b1, b2, activation="silu", bias=None, bias2=None):
    """The gated product, and how far its two sums' magnitudes can move it."""
    gate, gate_size = activated(*product(a, b1, bias), activation)
    up, up_size = product(a, b2, bias2)
    if isinstance(activation, tilefish.ClampedSiLU):
        up = up.clamp(-activation.limit, activation.limit) + activation.offset
    return gate * up, gate_size * up.abs() + gate.abs() * up_size


def moe(
    x, ids, weights, gate, up, down, *, gate_bias=None, up_bias=None, down_bias=None,
    activation="silu", weights_first=False, first_expert=0, total_experts=None,
):  # fmt: skip
    """The layer's result, and a bound for the roundings of both products and of the sum."""
    want = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    bound, eps = torch.zeros_like(want), 0.55 * torch.finfo(x.dtype).eps
    bound += eps * torch.finfo(x.dtype).tiny  # a sum may be subnormal
    for e in range(len(up)):
        *token, slot = (ids == first_expert + e).nonzero(as_tuple=True)
        share, rows = weights[(*token, slot)].float()[:, None], x[tuple(token)]
        if weights_first:
            share, rows = torch.ones_like(share), (rows * share).to(x.dtype)
        first, second, last = (b if b is None else b[e] for b in (gate_bias, up_bias, down_bias))
        if gate is None:
            hidden, size = activated(*product(rows, up[e], second), activation)
        else:
            hidden, size = gated(rows, gate[e], up[e], activation, first, second)
        out, magnitude = product(hidden, down[e], last)
        error = eps * (magnitude + 2 * out.abs()) + 4e-6 * size @ down[e].abs().T + 1e-6
        want.index_put_(token, share * out, accumulate=True)
        bound.index_put_(token, share.abs() * error, accumulate=True)
    return want, bound


def assert_mlp(got, x, gate, up, down, activation="silu"):
    """Allows the rounding of the gated product to x's type, and that of the output."""
    want, magnitude = product(gated(x, gate, up, activation)[0], down)
    assert_within(got, want, torch.finfo(x.dtype).eps * 0.55 * (magnitude + want.abs()))


def grouped(a, ends, multiply):
    """`multiply(rows, group)` for each group, and zeros past the last."""
    starts = [0, *ends[:-1]]
    parts = [multiply(a[s:e], g) for g, (s, e) in enumerate(zip(starts, ends, strict=True))]
    rest = parts[0][0].new_zeros(len(a) - ends[-1], parts[0][0].shape[1])
    return tuple(torch.cat([*pieces, rest]) for pieces in zip(*parts, strict=True))


# Block-sparse


def block_sparse(device, dtype, rows, cols, block, density=0.4):
    """A dense tensor in which random blocks are zero."""
    height, width = block
    kept = torch.rand(math.ceil(rows / height), math.ceil(cols / width)) < density
    kept[-1, -1] = True
    mask = kept.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :cols]
    return randn(device, dtype, rows, cols).where(mask.to(device), 0)


def check_bsr(a, dense, n=40, **options):
    b = randn(a.device, a.dtype, dense.shape[1], n)
    out = tilefish.bsr_matmul(a, b, **options)
    assert_product(out, *product(dense.to(a.device), b.T))
    return out
