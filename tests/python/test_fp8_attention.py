"""Attention over e4m3 caches, with large heads, and as MLA, against fp64."""

import math

import pytest
import torch

import reference as ref
import tilefish
from reference import BF16, NAN, assert_attention, ints, randn

F16, E4M3 = torch.float16, torch.float8_e4m3fn


def fp8(device, *shape, deviation=1):
    return (deviation * randn(device, torch.float32, *shape)).clamp(-448, 448).to(E4M3)


def need_fp8_queries(device):
    if not any(name.startswith(("cpu", "sm90")) for name in tilefish.variants("attention", device)):
        pytest.skip("on a GPU, an e4m3 q needs the Hopper kernels")


def scaled(x, scale):
    """x's values in fp64. A scale for each KV head also covers the query heads that share it."""
    scale = torch.as_tensor(1 if scale is None else scale, device=x.device).double().flatten()
    return x.double() * scale.repeat_interleave(x.shape[-2] // len(scale))[:, None]


def expected(q, k, v, q_scale=None, k_scale=None, v_scale=None, **options):
    return ref.attention(scaled(q, q_scale), scaled(k, k_scale), scaled(v, v_scale), **options)


def assert_fp8_queries(out, lse, want, want_lse):
    """For standard-normal values and dim 128, where 2^-10 of a logit's magnitude is 0.007."""
    slack = 7e-3 if out.is_cuda else 0
    ref.assert_within(out, want, torch.finfo(out.dtype).eps * (1.5 + want.abs()) + slack)
    ref.assert_within(lse, want_lse, 2e-3 + slack)


def paged(cache, page):
    """A cache of any type in shuffled pages, among pages of NaN, and its block table."""
    pages, _, table = ref.paged(cache.float(), cache.float(), page)
    return pages.to(cache.dtype), table


SCALES = {
    "number": lambda device: 0.011,
    "scalar tensor": lambda device: torch.tensor(0.009, device=device),
    "one": lambda device: torch.tensor([-0.01], device=device),
    "strided heads": lambda device: torch.tensor([0.004, NAN, 0.012], device=device)[::2],
}


@pytest.mark.parametrize("kind", SCALES)
def test_fp8_cache(device, dtype, kind):
    q, (k, v) = randn(device, dtype, 2, 9, 4, 128), fp8(device, 2, 2, 150, 2, 128, deviation=100)
    k_scale = SCALES[kind](device)
    options = {"k_scale": k_scale, "v_scale": 0.7 * k_scale, "causal": True}
    out, lse = tilefish.attention(q, k, v, return_lse=True, **options)
    want, want_lse = expected(q, k, v, **options)
    assert out.dtype == dtype
    assert_attention(out, want, lse, want_lse)


def test_every_e4m3_value_is_read_exactly(device):
    v = torch.arange(256, device=device).to(torch.uint8).view(E4M3).view(1, 1, 1, 256)
    out = tilefish.attention(randn(device, BF16, 1, 1, 1, 256), fp8(device, 1, 1, 1, 256), v)
    finite = ~v.float().isnan()
    assert torch.equal(out.float()[finite], v.float()[finite]) and out[~finite].isnan().all()


@pytest.mark.parametrize("page", [1, 16])
def test_a_packed_step_over_fp8_pages(device, page):
    q, cache = randn(device, BF16, 12, 4, 64), fp8(device, 3, 160, 4, 64, deviation=50)
    starts, lengths = [0, 1, 11, 12], ints(device, [160, 37, 5])
    cache.view(torch.uint8)[1, 37:] = 255
    pages, table = paged(cache, page)
    options = {
        "k_scale": torch.tensor([0.02, 0.01], device=device), "v_scale": 0.02, "scale": 0.1,
        "causal": True, "window": (90, 0), "softcap": 5.0, "sinks": randn(device, BF16, 4),
    }  # fmt: skip
    out = tilefish.attention_varlen(
        q, *pages.chunk(2, 2), ints(device, starts), None, 10, 0, kv_lengths=lengths,
        block_table=table, **options,
    )  # fmt: skip
    for b in range(3):
        rows, (k, v) = slice(*starts[b : b + 2]), cache[b, None].chunk(2, 2)
        want, _ = expected(q[None, rows], k, v, kv_lengths=lengths[b, None], **options)
        assert_attention(out[None, rows], want)


@pytest.mark.parametrize("kind", ["number", "strided heads"])
@pytest.mark.parametrize("out_dtype", [None, F16])
def test_fp8_queries(device, kind, out_dtype):
    need_fp8_queries(device)
    q = fp8(device, 2, 200, 4, 128, deviation=100)
    k, v = fp8(device, 2, 2, 300, 2, 128, deviation=100)
    options = dict.fromkeys(["q_scale", "k_scale", "v_scale"], SCALES[kind](device))
    given = out_dtype and torch.empty(q.shape, device=device, dtype=out_dtype)
    out, lse = tilefish.attention(q, k, v, causal=True, return_lse=True, out=given, **options)
    assert out.dtype == (out_dtype or BF16)
    assert_fp8_queries(out, lse, *expected(q, k, v, causal=True, **options))


@pytest.mark.parametrize("q_dtype", [F16, E4M3], ids=["fp16", "e4m3"])
def test_one_key_that_matters_among_128k(device, q_dtype):
    """It has half of the weight. The others' values are 1, so none of theirs may go missing."""
    if q_dtype == E4M3:
        need_fp8_queries(device)
    keys = 131072
    q, k = randn(device, F16, 1, 2, 1, 64), randn(device, F16, 1, keys, 1, 64)
    q[..., 0], k[..., 0], v = 8, 0, torch.ones_like(k)
    k[0, 77777, 0, 0], v[0, 77777] = math.log(keys) + 0.5, randn(device, F16, 64)
    q, k, v = q.to(q_dtype), k.to(E4M3), v.to(E4M3)
    out = tilefish.attention(q, k, v, out=torch.empty(q.shape, device=device, dtype=F16))
    ref.assert_within(out, expected(q, k, v)[0], 0.01)


@pytest.mark.parametrize(("dim", "v_dim"), [(160, 160), (192, 128), (512, 512), (64, 320)])
def test_large_heads(device, dim, v_dim):
    q, k, _ = ref.qkv(device, BF16, dim=dim)
    v = randn(device, BF16, *k.shape[:3], v_dim)
    halves = [ref.check_attention(q, k[:, s], v[:, s]) for s in (slice(64), slice(64, None))]
    want, want_lse = ref.attention(q, k, v)
    out, lse = tilefish.merge_attention(*zip(*halves, strict=True))
    assert_attention(out, want, lse, want_lse)


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=["bf16", "e4m3"])
@pytest.mark.parametrize(("heads", "queries"), [(8, 1), (16, 3), (128, 2)])
def test_mla(device, cache_dtype, heads, queries):
    q = randn(device, BF16, 2, queries, heads, 576)
    cache = randn(device, BF16, 2, 192, 1, 576).to(cache_dtype)
    k, table = paged(cache, 64)
    options = {"causal": True, "kv_lengths": ints(device, [192, 70])}
    if cache_dtype == E4M3:
        options.update(k_scale=0.5, v_scale=0.5)
    out, lse = tilefish.attention(q, k, k[..., :512], block_table=table, return_lse=True, **options)
    want, want_lse = expected(q, cache, cache[..., :512], **options)
    assert_attention(out, want, lse, want_lse)


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=["bf16", "e4m3"])
def test_sparse_mla_through_pages_of_one(device, cache_dtype):
    q, k = randn(device, BF16, 3, 1, 16, 576), randn(device, BF16, 400, 1, 1, 576).to(cache_dtype)
    picks, counts = torch.rand(3, 400, device=device).topk(96).indices, ints(device, [96, 20, 96])
    picks[1, 20:] = -1
    out = tilefish.attention(q, k, k[..., :512], block_table=picks.int(), kv_lengths=counts)
    chosen = k.double()[picks, 0]
    assert_attention(out, ref.attention(q, chosen, chosen[..., :512], kv_lengths=counts)[0])


REFUSED = {
    "k_scale.* expected .*e4m3": lambda q, k: ((q, q, q), {"k_scale": 0.5}),
    "v_scale.* expected .*e4m3": lambda q, k: ((q, q, q), {"v_scale": q.new_ones(1).float()}),
    "q_scale.* expected .*e4m3": lambda q, k: ((q, k, k), {"q_scale": 2}),
    "k_scale has 3 entries": lambda q, k: ((q, k, k), {"k_scale": q.new_ones(3).float()}),
    "k_scale is fp16": lambda q, k: ((q, k, k), {"k_scale": q.new_ones(2)}),
    "k_scale is nan": lambda q, k: ((q, k, k), {"k_scale": NAN}),
    "v_scale is 1e.60": lambda q, k: ((q, k, k), {"v_scale": 1e60}),
    "v_scale is of type list": lambda q, k: ((q, k, k), {"v_scale": [1.0]}),
    "v is fp16": lambda q, k: ((q, k, q), {}),
    "k is fp16": lambda q, k: ((k, q, q), {}),
    "float8_e5m2": lambda q, k: ((q, k.view(torch.float8_e5m2), k), {}),
    "multiple of 16": lambda q, k: ((q[..., :8], k[..., :8], k), {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(device, message):
    q = randn(device, F16, 1, 3, 2, 64)
    (operands, options), out = REFUSED[message](q, q.to(E4M3)), torch.full_like(q, 7)
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        tilefish.attention(*operands, out=out, **options)
    assert (out == 7).all()


def test_a_dim_of_576_is_for_mla_alone(device):
    k = randn(device, F16, 1, 3, 1, 576)
    with pytest.raises(NotImplementedError, match="v must be the first columns of k"):
        tilefish.attention(k, k, k[..., :512].clone())


def test_autocast_leaves_fp8_alone(device):
    q, (k, v) = randn(device, F16, 1, 3, 2, 64), fp8(device, 2, 1, 9, 2, 64)
    with torch.autocast(device, BF16):
        assert torch.equal(
            tilefish.attention(q.float(), k, v), tilefish.attention(q.to(BF16), k, v)
        )
        assert tilefish.attention(q, k, v).dtype == F16


@pytest.mark.cuda
def test_a_graph_reads_the_scales_at_each_replay():
    q, (k, v) = randn("cuda", F16, 2, 1, 4, 128), fp8("cuda", 2, 2, 300, 2, 128)
    scales = dict(zip(["k_scale", "v_scale"], torch.ones(2, 2, device="cuda"), strict=True))
    graph, out = ref.captured(lambda: tilefish.attention(q, k, v, **scales))
    for scale in scales.values():
        scale.uniform_(0.2, 0.8)
    graph.replay()
    assert_attention(out, expected(q, k, v, **scales)[0])


# Inductor's start takes many seconds, and it treats views alike on both devices.
@pytest.mark.unpoisoned
@pytest.mark.parametrize(
    ("device", "backend", "dynamic"),
    [
        ("cpu", "inductor", False),
        ("cpu", "aot_eager", True),
        pytest.param("cuda", "aot_eager", False, marks=pytest.mark.cuda),
    ],
)
def test_compiled(device, backend, dynamic):
    need_fp8_queries(device)

    def calls(q, cache, new, small, scale, number):
        joined = torch.cat([new[..., :512] * 2, new[..., 512:]], -1)
        doubled = new * 2
        cache[:, -3:] = new.to(E4M3)
        starts = torch.arange(0, 4, 3, device=q.device, dtype=torch.int32)
        return (
            tilefish.attention(q, cache, cache[..., :512], k_scale=number, v_scale=scale),
            tilefish.attention(q, joined, joined[..., :512]),
            tilefish.attention(q, doubled, doubled[..., :512]),
            tilefish.attention_varlen(
                small, small, small, starts, starts, 3, 3, q_scale=scale, v_scale=number
            ),
        )

    torch.compiler.reset()
    compiled = torch.compile(calls, backend=backend, fullgraph=True, dynamic=dynamic)
    q, cache = randn(device, BF16, 2, 1, 8, 576), fp8(device, 2, 40, 1, 576)
    rest = (
        randn(device, BF16, 2, 3, 1, 576),
        fp8(device, 3, 2, 64),
        torch.tensor(0.5, device=device),
    )
    for number in (0.25, 0.75) if dynamic else (0.25,):
        got = compiled(q, cache.clone(), *rest, number)
        assert all(map(torch.equal, got, calls(q, cache.clone(), *rest, number)))
