"""`add_rms_norm` and `kv_append` against fp64."""

import pytest
import torch

import reference as ref
from reference import NAN, assert_within, ints, randn
from tilefish import add_rms_norm, attention, gemm, kv_append

F16, BF16, F32, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
EPS = 1e-6


def normalised(x, weight, offset=0.0):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * (weight.double() + offset)


def rotated(x, cos, sin, interleaved=False, start=0):
    """As a product of complex numbers. The tables have a row for each token."""
    x, pairs = x.double().clone(), cos.shape[-1]
    part = x[..., start : start + 2 * pairs]
    a, b = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.complex(a, b) * torch.complex(cos.double(), sin.double()).unsqueeze(-2)
    a.copy_(turned.real)
    b.copy_(turned.imag)
    return x


def tables(device, dtype, *shape):
    """The two halves of one buffer, as vLLM keeps them."""
    angles = 7 * torch.rand(shape, device=device)
    return torch.cat([angles.cos(), angles.sin()], -1).to(dtype).chunk(2, -1)


def assert_rounded(got, want):
    assert_within(got, want, want.abs() * (torch.finfo(got.dtype).eps / 2) + 1e-5)


def assert_bits(got, want):
    assert got.dtype == want.dtype
    assert torch.equal(got.contiguous().view(torch.uint8), want.contiguous().view(torch.uint8))


def blank(device, dtype, *shape):
    return torch.full(shape, NAN, device=device).to(dtype)


@pytest.mark.parametrize("shape", [(0, 64), (8,), (1, 4096), (2, 3, 1160), (2, 20000)])
def test_norm(device, dtype, shape):
    x, residual = randn(device, dtype, *shape), randn(device, dtype, *shape)
    weight = randn(device, dtype, shape[-1])
    out, total = add_rms_norm(x, residual, weight, EPS)
    assert_bits(total, x + residual)
    assert_rounded(out, normalised(total, weight))
    out, total = add_rms_norm(x, None, weight.float(), EPS, weight_offset=1.0)
    assert total is x
    assert_rounded(out, normalised(x, weight, 1.0))


@pytest.mark.parametrize("width", [256, 20000])
@pytest.mark.parametrize("crossed", [False, True])
def test_norm_in_place(device, width, crossed):
    x, residual = randn(device, BF16, 40, 2, width).unbind(1)
    weight = randn(device, BF16, width)
    want = add_rms_norm(x, residual, weight, EPS)
    out, total = (residual, x) if crossed else (x, residual)
    got = add_rms_norm(x, residual, weight, EPS, out=out, sum_out=total)
    assert got[0] is out and got[1] is total
    assert_bits(torch.stack(got), torch.stack(want))


def test_norm_takes_any_layout(device):
    x, out = (randn(device, F16, 3, 5, 65)[..., 1:].transpose(0, 1) for _ in range(2))
    weight, total = randn(device, F16, 128)[::2], blank(device, F16, 64, 3, 5).permute(2, 1, 0)
    add_rms_norm(x, x, weight, EPS, out=out, sum_out=total)
    assert_bits(total, x + x)
    assert_rounded(out, normalised(total, weight))


def test_a_row_does_not_depend_on_its_batch(device):
    x, weight = randn(device, BF16, 300, 2048), randn(device, F32, 2048)
    whole = add_rms_norm(x, x, weight, EPS)[0]
    assert_bits(add_rms_norm(x[-2:], x[-2:], weight, EPS)[0], whole[-2:])


def test_fp8_rows_are_those_that_gemm_would_make(device, dtype):
    x, weight = randn(device, dtype, 2, 9, 512), randn(device, dtype, 512)
    x[1, 2] = 0
    exact, total = add_rms_norm(x, x, weight, EPS)
    rows, again, scale = add_rms_norm(x, x, weight, EPS, out_dtype=FP8)
    assert_bits(again, total)
    values = rows.double() * scale[..., None]
    assert torch.equal(values, ref.rows_in_fp8(exact))
    b, b_values = ref.random_weight("nvfp4", device, 64, 512)
    ref.assert_product(gemm(rows, b, a_scale=scale), *ref.product(values, b_values))


@pytest.mark.parametrize("order", ["rows", "heads", "kv together", "slots"])
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_append_copies_and_skips(device, dtype, order, index):
    k, v = randn(device, dtype, 2, 7, 3, 40)
    caches = {
        "rows": blank(device, dtype, 2, 4, 5, 3, 40),
        "heads": blank(device, dtype, 2, 4, 3, 5, 40).transpose(2, 3),
        "kv together": blank(device, dtype, 4, 3, 5, 2, 40).permute(3, 0, 2, 1, 4),
        "slots": blank(device, dtype, 2, 20, 3, 40),
    }[order]
    far = 2**32 + 1 if index == torch.int64 else 2**31 - 1
    slots = torch.tensor([19, -1, 0, 20, 7, far, 5], dtype=index, device=device)
    assert kv_append(k, v, *caches, slots) is None
    want = blank(device, dtype, 2, 20, 3, 40)
    want[:, [19, 0, 7, 5]] = torch.stack([k, v])[:, ::2]
    assert_bits(caches.reshape(want.shape), want)


@pytest.mark.parametrize("form", ["number", "scalar", "heads"])
def test_fp8_cache(device, dtype, form):
    k, v = 40 * randn(device, dtype, 6, 2, 192), randn(device, dtype, 6, 2, 128)
    scales = torch.tensor([0.1, 3.0] if form == "heads" else 0.1, device=device)
    k_cache, v_cache = blank(device, FP8, 6, 2, 192), blank(device, FP8, 6, 2, 128)
    slots = torch.arange(6, device=device)
    kv_append(k, v, k_cache, v_cache, slots, k_scale=0.1 if form == "number" else scales)
    quotients = k.double() / scales.double().view(-1, 1)
    assert quotients.abs().max() > 500
    assert_bits(k_cache, quotients.float().clamp(-448, 448).to(FP8))
    assert_bits(v_cache, v.to(FP8))


@pytest.mark.parametrize(
    ("dim", "pairs", "start", "interleaved", "norm"),
    [
        (128, 64, 0, False, False),  # Llama
        (128, 64, 0, False, True),  # Qwen3
        (128, 32, 0, True, False),  # GLM
        (80, 16, 0, False, True),
        (512, 256, 0, False, True),
        (576, 32, 512, True, False),  # MLA
        (1056, 520, 16, False, True),
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_from_a_fused_product(device, dtype, dim, pairs, start, interleaved, norm, in_place):
    q, k, v = randn(device, dtype, 9, 9, dim).split([5, 2, 2], dim=1)
    cos, sin = tables(device, F32 if norm else dtype, 30, pairs)
    positions, slots = torch.randint(-3, 34, (9,), device=device), torch.randperm(9, device=device)
    weights = {"q_norm": randn(device, dtype, dim), "k_norm": randn(device, F32, dim)}
    rows = positions.clamp(0, 29)
    want_q, want_k = (
        rotated(normalised(x, w, 1.0) if norm else x, cos[rows], sin[rows], interleaved, start)
        for x, w in zip((q, k), weights.values(), strict=True)
    )
    caches = blank(device, dtype, 2, 3, 3, 2, dim)
    out = kv_append(
        k, v, *caches, slots, q=q, q_out=q if in_place else None, cos=cos, sin=sin,
        positions=positions, interleaved=interleaved, rotary_start=start,
        **({**weights, "weight_offset": 1.0} if norm else {}),
    )  # fmt: skip
    assert (out is q) == in_place
    assert_rounded(out, want_q)
    assert_rounded(caches[0].flatten(0, 1)[slots], want_k)
    assert_bits(caches[1].flatten(0, 1)[slots], v)


def test_a_batch_with_its_own_tables_feeds_attention(device):
    q, k, v = (randn(device, F16, 2, heads, 5, 64).transpose(1, 2) for heads in (4, 2, 2))
    cos, sin = tables(device, F16, 2, 5, 32)
    k_cache, v_cache = blank(device, F16, 2, 2, 2, 8, 64).transpose(2, 3)
    slots = torch.arange(16, device=device).view(2, 8)[:, :5]
    want_q, want_k = rotated(q, cos, sin), rotated(k, cos, sin)
    assert kv_append(k, v, k_cache, v_cache, slots, q=q, q_out=q, cos=cos, sin=sin) is q
    assert_rounded(q, want_q)
    assert_rounded(k_cache[:, :5], want_k)
    out = attention(q, k_cache, v_cache, causal=True, kv_lengths=ints(device, [5, 5]))
    ref.assert_attention(out, ref.attention(q, k_cache[:, :5], v, causal=True)[0])


def step_for(device):
    weight, (cos, sin) = randn(device, F16, 256), tables(device, F32, 20, 32)

    def step(x, residual, kv, slots):
        x = add_rms_norm(x, residual, weight, EPS, sum_out=residual)[0]
        q, k, v = x.view(-1, 4, 64).split([2, 1, 1], dim=1)
        scales = {"k_scale": 0.02, "v_scale": cos[0, 0]} if kv.dtype == FP8 else {}
        q = kv_append(k, v, kv[0], kv[1], slots, q=q, cos=cos, sin=sin, positions=slots, **scales)
        rows, _, scale = add_rms_norm(x, None, weight, EPS, out_dtype=FP8)
        return q, rows, scale, residual, kv

    return step


def step_inputs(device, cache_type, tokens):
    x, residual = randn(device, F16, tokens, 256), randn(device, F16, tokens, 256)
    slots = torch.randperm(20, device=device)[:tokens]
    return x, residual, randn(device, F32, 2, 5, 4, 1, 64).to(cache_type), slots


@pytest.mark.unpoisoned
@pytest.mark.parametrize("cache_type", [F16, FP8])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_step_writes_views_of_its_inputs(device, backend, cache_type):
    torch.compiler.reset()
    step = step_for(device)
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    with torch.inference_mode():
        for tokens, stance in ((7, "default"), (11, "fail_on_recompile")):
            inputs = step_inputs(device, cache_type, tokens)
            want = step(*(x.clone() for x in inputs))
            with torch.compiler.set_stance(stance):
                got = compiled(*inputs)
            for pair in zip((*got[:3], *inputs[1:3]), want, strict=True):
                assert_bits(*pair)


@pytest.mark.unpoisoned
@pytest.mark.parametrize("cut", ["outside", "inside", "both", "by a number"])
def test_inductor_finds_a_cache_in_its_pool(device, cut):
    def step(k, pool, slots, first):
        views = {"outside": pool, "inside": pool[1], "both": pool[1], "by a number": pool[first:]}
        kv_append(k, None, views[cut], None, slots)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    k, slots = randn(device, F16, 3, 2, 64), torch.arange(3, device=device)
    with torch.inference_mode():
        for rows, first in ((5, 2), (5, 3), (7, 2)):
            got, want = (torch.zeros(4, 6, rows, 2, 64, dtype=F16, device=device) for _ in range(2))
            for function, pool in ((compiled, got), (step, want)):
                function(k, pool[first if cut in ("outside", "both") else 0], slots, first)
            assert want.any()
            assert_bits(got, want)


@pytest.mark.cuda
def test_one_graph_serves_any_slots():
    step, inputs = step_for("cuda"), step_inputs("cuda", FP8, 7)
    graph, got = ref.captured(lambda: step(*inputs))
    for _ in range(2):
        fresh = step_inputs("cuda", FP8, 7)
        for held, new in zip(inputs, fresh, strict=True):
            held.copy_(new)
        graph.replay()
        for pair in zip(got, step(*fresh), strict=True):
            assert_bits(*pair)


def zeros(*shape, dtype=F16):
    return torch.zeros(shape, dtype=dtype)


ROTARY = {"cos": zeros(3, 16), "sin": zeros(3, 16)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": zeros(32)}, ValueError, r"k has shape \[32\]"),
        ({"k": zeros(1, 3, 2, 32)}, ValueError, r"v has shape \[3, 2, 32\]; expected \[1, 3\]"),
        ({"v": None}, ValueError, "v is absent, but v_cache is given"),
        ({"v_cache": zeros(3, 4, 2, 32)}, ValueError, "v_cache has shape"),
        ({"v_cache": zeros(2, 4, 2, 33)[..., 1:]}, NotImplementedError, "v_cache .* 16 bytes"),
        ({"v_cache": zeros(2, 4, 2, 32, dtype=BF16)}, ValueError, "v_cache is bf16"),
        ({"v_cache": zeros(2, 4, 2, 32)._neg_view()}, ValueError, "v_cache is a negated view"),
        ({"slots": torch.zeros(3)}, ValueError, "slots is fp32"),
        ({"k_scale": 2.0}, ValueError, "k has a scale, but k_cache is fp16"),
        ({"k_scale": 0.0}, ValueError, "k_scale is 0.0; expected a positive"),
        ({"v_scale": "1"}, TypeError, "v_scale is of type str"),
        ({"q_out": zeros(3, 2, 32)}, ValueError, "q_out is given, but q is None"),
        ({"q_norm": zeros(32)}, ValueError, "q_norm is given, but q is absent"),
        ({"interleaved": True}, ValueError, "interleaved is set, but cos is absent"),
        ({**ROTARY, "rotary_start": 16}, ValueError, "within the head dim"),
        ({"cos": zeros(3, 12), "sin": zeros(3, 12)}, NotImplementedError, "multiple of 8"),
        ({"k_norm": zeros(32).requires_grad_()}, NotImplementedError, "requires a gradient"),
    ],
)
def test_append_refuses(changes, error, message):
    k, cache = torch.ones(3, 2, 32, dtype=F16), zeros(2, 4, 2, 32)
    given = {"k": k, "v": k, "k_cache": cache, "v_cache": cache.clone(), "slots": torch.arange(3)}
    with pytest.raises(error, match=message):
        kv_append(**{**given, **changes})
    assert not cache.any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": zeros()}, ValueError, r"x has shape \[\]"),
        ({"residual": zeros(3, 2, 16)}, ValueError, r"residual has shape \[3, 2, 16\]"),
        ({"weight": zeros(8)}, ValueError, r"weight has shape \[8\]"),
        ({"eps": -1.0}, ValueError, "eps is -1"),
        ({"out_dtype": F32}, ValueError, "out is fp32"),
        ({"sum_out": zeros(6, 16)}, ValueError, r"sum_out has shape \[6, 16\]"),
        ({"sum_out": zeros(3, 16).expand(2, 3, 16)}, ValueError, "sum_out .* overlap itself"),
    ],
)
def test_norm_refuses(changes, error, message):
    given = {"x": zeros(2, 3, 16), "residual": zeros(2, 3, 16), "weight": zeros(16), "eps": EPS}
    with pytest.raises(error, match=message):
        add_rms_norm(**{**given, **changes})
