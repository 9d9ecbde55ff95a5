"""attention, attention_varlen and merge_attention against fp64."""

from itertools import accumulate

import pytest
import torch

import reference as ref
import tilefish
from reference import INF, NAN, assert_attention, check_attention, ints, qkv, randn

F16 = torch.float16

OPTIONS = {
    "plain": lambda device: {},
    "causal": lambda device: {"causal": True},
    "scale": lambda device: {"scale": 0.05},
    "zero scale": lambda device: {"scale": 0.0, "causal": True},
    "negative scale": lambda device: {"scale": -0.1, "causal": True},
    "window": lambda device: {"window": (20, 3)},
    "own key only": lambda device: {"window": [0, 0]},
    "softcap": lambda device: {"softcap": 1.5},
    "sinks": lambda device: {"sinks": randn(device, torch.float32, 4) + 4},
    "bool mask": lambda device: {"mask": torch.rand(2, 1, 70, 150, device=device) < 0.5},
    "additive mask": lambda device: {"mask": randn(device, torch.float32, 70, 150)},
    "lengths": lambda device: {"kv_lengths": ints(device, [33, 149]), "causal": True},
    "lengths out of range": lambda device: {"kv_lengths": ints(device, [-4, 10**6])},
    "everything": lambda device: {
        "causal": True,
        "window": (90, -1),
        "softcap": 3.0,
        "sinks": randn(device, torch.float32, 4),
        "mask": randn(device, torch.float32, 4, 1, 150),
        "kv_lengths": ints(device, [150, 61]),
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_option(device, dtype, name):
    check_attention(*qkv(device, dtype), **OPTIONS[name](device))


def test_sinks_and_mask_in_the_type_of_q(device, dtype):
    sinks, mask = randn(device, dtype, 4), randn(device, dtype, 150)
    check_attention(*qkv(device, dtype), sinks=sinks, mask=mask)


def test_long_decode(device, dtype):
    check_attention(*qkv(device, dtype, 1, 1, 5000, 8, 2, 128), causal=True)


@pytest.mark.parametrize(("batch", "seq_q"), [(0, 5), (2, 0)])
def test_no_queries(device, batch, seq_q):
    out, lse = tilefish.attention(*qkv(device, F16, batch, seq_q), return_lse=True)
    assert (out.shape, lse.shape) == ((batch, seq_q, 4, 64), (batch, 4, seq_q))


@pytest.mark.parametrize("case", ["masked row", "no keys", "more queries than keys"])
def test_query_that_sees_no_key(device, dtype, case):
    mask = (torch.arange(5, device=device) >= 3)[:, None]
    seq_k, options = {
        "masked row": (9, {"mask": mask}),
        "no keys": (0, {}),
        "more queries than keys": (2, {"causal": True}),
    }[case]
    out, lse = check_attention(*qkv(device, dtype, 2, 5, seq_k), **options)
    assert (out[:, :3] == 0).all()
    assert (lse[..., :3] == -INF).all()


@pytest.mark.parametrize("seq_q", [1, 40])
@pytest.mark.parametrize("page_size", [None, 16, 64, 256])
def test_cache_with_nan_past_the_lengths(device, dtype, page_size, seq_q):
    q, k, v = qkv(device, dtype, 3, seq_q, 512)
    lengths = [77, 0, 300]
    for i, length in enumerate(lengths):
        k[i, length:] = v[i, length:] = NAN
    options = {"causal": True, "kv_lengths": ints(device, lengths)}
    want, want_lse = ref.attention(q, k, v, **options)
    if page_size:
        k, v, options["block_table"] = ref.paged(k, v, page_size)
    out, lse = tilefish.attention(q, k, v, return_lse=True, **options)
    assert_attention(out, want, lse, want_lse)


def test_page_out_of_range_reads_as_zeros(device):
    q, k, v = qkv(device, F16, 2, 3, 64)
    k_pages, v_pages, table = ref.paged(k, v, 16)
    table[0, 1], table[1, 3] = -1, 10**6
    k[0, 16:32] = v[0, 16:32] = k[1, 48:] = v[1, 48:] = 0
    out = tilefish.attention(q, k_pages, v_pages, block_table=table)
    assert_attention(out, ref.attention(q, k, v)[0])


def test_batch_stride_of_two_to_the_thirty(device):
    def far_apart(count):
        # Bare storage is not poisoned, so only the pages in use are touched.
        storage = torch.UntypedStorage(2 * (2**31 + 2**16), device=device)
        memory = torch.zeros(0, dtype=F16, device=device).set_(storage)
        return memory.as_strided((count, 3, 40, 2, 64), (2**14, 2**30, 128, 64, 1))

    (q, k, v), (out,) = far_apart(3), far_apart(1)
    for x in (q, k, v):
        x.copy_(randn(device, F16, *x.shape))
    tilefish.attention(q, k, v, out=out.fill_(NAN))
    assert_attention(out, ref.attention(q, k, v)[0])


LAYOUTS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced from a packed tensor": lambda x: torch.stack([x, x, x], 2)[:, :, 1],
    "every other element": lambda x: torch.stack([x, x], -1)[..., 0],
    "misaligned pointer": lambda x: torch.cat([x[..., :1], x, x[..., :7]], -1)[..., 1:-7],
    "misaligned stride": lambda x: torch.cat([x, x[..., :4]], -1)[..., :-4],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_change_the_result(device, layout):
    q, k, v = qkv(device, F16)
    arrange = LAYOUTS[layout]
    want, _ = check_attention(q, k, v)
    assert torch.equal(tilefish.attention(q, arrange(k), v), want)
    out = arrange(torch.full_like(q, NAN))
    assert tilefish.attention(arrange(q), arrange(k), arrange(v), out=out) is out
    assert torch.equal(out, want)


def test_keys_shared_by_the_batch(device):
    q, k, v = qkv(device, F16)
    check_attention(q, k[:1].expand_as(k), v[:1].expand_as(v))


def packed(device, dtype, q_lengths, k_lengths):
    q, k, v = (x[0] for x in qkv(device, dtype, 1, sum(q_lengths), sum(k_lengths)))
    starts = [ints(device, [0, *accumulate(lengths)]) for lengths in (q_lengths, k_lengths)]
    return q, k, v, *starts, max(q_lengths), max(k_lengths)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (9, 2), "softcap": 2.0}])
def test_varlen_with_empty_sequences_and_a_nan_neighbour(device, dtype, options):
    q_lengths, k_lengths = [37, 0, 5, 130, 3, 1], [50, 4, 20, 141, 0, 70]
    args = packed(device, dtype, q_lengths, k_lengths)
    qs, ks, vs = args[0].split(q_lengths), args[1].split(k_lengths), args[2].split(k_lengths)
    for x in (ks[1], vs[1], ks[2], vs[2]):
        x.fill_(NAN)
    out, lse = tilefish.attention_varlen(*args, return_lse=True, **options)
    outs, lses = out.split(q_lengths), lse.split(q_lengths, 1)
    for i in (0, 3, 4, 5):
        want, want_lse = ref.attention(qs[i][None], ks[i][None], vs[i][None], **options)
        assert_attention(outs[i], want[0], lses[i], want_lse[0])


def test_varlen_queries_over_a_paged_cache(device):
    q_lengths, lengths = [1, 45], ints(device, [100, 60])
    q = randn(device, F16, 46, 4, 64)
    _, k, v = qkv(device, F16, seq_k=128)
    k_pages, v_pages, table = ref.paged(k, v, 16)
    out = tilefish.attention_varlen(
        q, k_pages, v_pages, ints(device, [0, 1, 46]), None, 45, 128,
        causal=True, kv_lengths=lengths, block_table=table,
    )  # fmt: skip
    for i, (part, got) in enumerate(zip(q.split(q_lengths), out.split(q_lengths), strict=True)):
        want, _ = ref.attention(
            part[None], k[i, None], v[i, None], causal=True, kv_lengths=lengths[i, None]
        )
        assert_attention(got, want[0])


@pytest.mark.parametrize("layout", ["heads first", "every other element"])
def test_varlen_leaves_rows_outside_every_sequence(device, layout):
    q, k, v = (x[0] for x in qkv(device, F16, 1, 20, 20))
    out = LAYOUTS[layout](torch.full_like(q, 7))
    starts = ints(device, [0, 12])
    tilefish.attention_varlen(q, k, v, starts, starts, 12, 12, out=out)
    assert_attention(out[:12], ref.attention(q[None, :12], k[None, :12], v[None, :12])[0][0])
    assert (out[12:] == 7).all()


def test_varlen_zeroes_the_unused_rows_of_a_new_result(device):
    q, k, v = (x[0] for x in qkv(device, F16, 1, 20, 20))
    starts = ints(device, [2, 9, 14])
    out, lse = tilefish.attention_varlen(q, k, v, starts, starts, 6, 6, return_lse=True)
    for rows in (slice(2), slice(8, 9), slice(14, None)):
        assert (out[rows] == 0).all()
        assert (lse[:, rows] == -INF).all()
    for rows in (slice(2, 8), slice(9, 14)):
        assert_attention(out[rows], ref.attention(*(x[None, rows] for x in (q, k, v)))[0][0])


@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (64, 136)])
def test_values_with_a_dim_of_their_own(device, dtype, dim, v_dim):
    q, k, _ = qkv(device, dtype, dim=dim)
    check_attention(q, k, qkv(device, dtype, dim=v_dim)[2], causal=True)


@pytest.mark.parametrize("is_packed", [False, True])
def test_merge(device, dtype, is_packed):
    q, k, v = qkv(device, dtype, batch=1 if is_packed else 2)
    sinks = randn(device, torch.float32, 4)
    parts = [
        tilefish.attention(q, k[:, keys], v[:, keys], sinks=own, return_lse=True)
        for keys, own in ((slice(40), sinks), (slice(0), None), (slice(40, None), None))
    ]
    parts.append(ref.attention(q, k, v, sinks=sinks))
    *parts, (want, want_lse) = [(o[0], lse[0]) for o, lse in parts] if is_packed else parts
    out, lse = tilefish.merge_attention(*zip(*parts, strict=True))
    assert_attention(out, want, lse, want_lse)
    into = torch.full_like(out, NAN)
    tilefish.merge_attention(*map(torch.stack, zip(*parts, strict=True)), out=into)
    assert torch.equal(into, out)


@pytest.mark.parametrize(("outs", "lses"), [(0, 0), (2, 1), (33, 33)])
def test_merge_refuses_a_bad_count(outs, lses):
    out, lse = tilefish.attention(*qkv("cpu", F16), return_lse=True)
    with pytest.raises(ValueError, match=f"outs has {outs} parts"):
        tilefish.merge_attention([out] * outs, [lse] * lses)


@pytest.mark.parametrize(("heads", "tokens"), [(8, 512), (16, 1024)])
def test_error_is_under_2e_3_in_every_trial(device, heads, tokens):
    errors = []
    for _ in range(100 if device == "cuda" else 2):
        q, k, v = qkv(device, F16, 1, tokens, tokens, heads, heads, 64)
        q64, k64, v64 = (x.double().transpose(1, 2) for x in (q, k, v))
        want = ((q64 / 8) @ k64.mT).softmax(-1) @ v64
        errors.append((tilefish.attention(q, k, v).double() - want.transpose(1, 2)).abs().max())
    assert torch.stack(errors).max() < 2e-3


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("data", ["normal", "outliers", "large logits", "negative logits"])
def test_error_is_within_twice_that_of_16_bit_pytorch(device, dtype, data, causal):
    q, k, v = qkv(device, dtype, 1, 200, 333, 4, 4, 128)
    if data == "outliers":
        q, k, v = (x + 10 * torch.randn_like(x) * (torch.rand_like(x) < 0.002) for x in (q, k, v))
    elif data == "large logits":
        q, k = 16 * q, 16 * k
    elif data == "negative logits":
        q, k = q + 12, k - 12
    want, _ = ref.attention(q, k, v, causal=causal)
    plain, _ = ref.attention(q, k, v, causal=causal, work=dtype)
    bound = 2 * (plain.double() - want).abs().max() + torch.finfo(dtype).eps / 2 * want.abs()
    ref.assert_within(tilefish.attention(q, k, v, causal=causal), want, bound)


BAD_ARGUMENTS = {
    "q": lambda q, k: (q[0, 0], ValueError),
    "k": lambda q, k: (k.double(), TypeError),
    "v": lambda q, k: (k[:, 1:], ValueError),
    "scale": lambda q, k: (NAN, ValueError),
    "softcap": lambda q, k: ("1", TypeError),
    "window": lambda q, k: (5, TypeError),
    "sinks": lambda q, k: (q[0, 0, 0, :3], ValueError),
    "mask": lambda q, k: (q[0, :3, 0], ValueError),
    "kv_lengths": lambda q, k: ([1, 2], TypeError),
    "variant": lambda q, k: ("no_such_kernel", ValueError),
}


@pytest.mark.parametrize("name", BAD_ARGUMENTS)
def test_bad_argument_is_named_and_nothing_is_written(device, name):
    q, k, v = qkv(device, F16)
    value, error = BAD_ARGUMENTS[name](q, k)
    out = torch.full_like(q, 7)
    with pytest.raises(error, match=rf"\b{name}\b"):
        tilefish.attention(**{"q": q, "k": k, "v": v, name: value}, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("dim", [12, 520])
def test_unsupported_head_dim(device, dim):
    with pytest.raises(NotImplementedError, match=str(dim)):
        tilefish.attention(*qkv(device, F16, dim=dim))


def test_output_may_not_overlap(device):
    q, k, v = qkv(device, F16)
    for out in (q, q.new_zeros(64).expand_as(q), q.new_zeros(1).expand_as(q)):
        with pytest.raises(ValueError, match="out"):
            tilefish.attention(q, k, v, out=out)


def test_autocast(device, dtype):
    q, k, v = ref.qkv(device, torch.float32, 1, 5, 9, 2, 2)
    other = torch.float16 if dtype == torch.bfloat16 else torch.bfloat16
    starts, mask = ints(device, [0, 9]), randn(device, other, 5, 9)
    calls = (
        lambda q, k, v: tilefish.attention(q, k, v, mask=mask),
        lambda q, k, v: tilefish.attention_varlen(
            q[0], k[0], v[0], starts.clamp(max=5), starts, 5, 9, mask=mask
        )[None],
        lambda *qkv: tilefish.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in qkv), mask
        ).transpose(1, 2),
    )
    want = ref.attention(q.to(dtype), k.to(dtype), v.to(dtype), mask=mask)[0]
    for call in calls:
        with torch.autocast(device, dtype):
            for out in (call(q, k, v), call(q, k, v.to(dtype)), call(q.to(dtype), k, v.to(dtype))):
                assert out.dtype == dtype
                ref.assert_attention(out, want)
            assert call(q.to(other), k.to(other), v.to(other)).dtype == other
        with pytest.raises((ValueError, NotImplementedError), match=r"(f|fp|float)32"):
            call(q, k, v)
