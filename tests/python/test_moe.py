"""`moe` against fp64."""

from functools import partial

import pytest
import torch

import reference as ref
from reference import INF, NAN, assert_within, randn
from tilefish import ClampedSiLU, moe

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def layer(device, scheme="nvfp4", count=5, hidden=160, inner=96):
    """Gate, up and down as prepacks, and their values. Each expert has its own global scales."""
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    made = [
        ref.random_weight(scheme, device, count, *shape, global_scale=(torch.rand(count) + 1) / 32)
        for shape in shapes
    ]
    return tuple(zip(*made, strict=True))


def routed(device, dtype, *tokens, top=3, experts=5, hidden=160):
    """Ids repeat, and some are just out of range."""
    ids = torch.randint(-1, experts + 1, (*tokens, top), device=device)
    return randn(device, dtype, *tokens, hidden), ids, randn(device, F32, *tokens, top)


@pytest.mark.parametrize("tokens", [0, 1, 7, 300])
def test_every_format(device, dtype, scheme, tokens):
    (weights, values), inputs = layer(device, scheme), routed(device, dtype, tokens)
    out = moe(*inputs, *weights)
    assert out.dtype == dtype
    assert_within(out, *ref.moe(*inputs, *values))


def test_weights_so_small_that_the_sum_is_subnormal(device):
    (weights, values), (x, ids, shares) = layer(device), routed(device, F16, 7)
    out = moe(x, ids, 1e-6 * shares, *weights)
    assert 0 < out.abs().max() < torch.finfo(F16).tiny
    assert_within(out, *ref.moe(x, ids, 1e-6 * shares, *values))


@pytest.mark.parametrize("tokens", [2, 90])
@pytest.mark.parametrize("model", ["gemma", "gpt-oss", "nemotron", "llama 4", "shard"])
def test_kinds_of_expert(device, model, tokens):
    (weights, values), inputs = layer(device, "mxfp4"), routed(device, BF16, tokens, experts=8)
    biases = {"up_bias": randn(device, BF16, 5, 96), "down_bias": randn(device, F32, 5, 160)}
    options = {
        "gemma": {"activation": "gelu_tanh"},
        "gpt-oss": {
            "activation": ClampedSiLU(limit=1.0),
            "gate_bias": -biases["up_bias"],
            **biases,
        },
        "nemotron": {"activation": "relu_squared", **biases},
        "llama 4": {"weights_first": True},
        "shard": {"first_expert": 2, "total_experts": 8},
    }[model]
    if model == "nemotron":
        weights, values = (None, *weights[1:]), (None, *values[1:])
    assert_within(moe(*inputs, *weights, **options), *ref.moe(*inputs, *values, **options))


@pytest.mark.parametrize("count", [896, 1024])
def test_many_experts(device, count):
    weights, values = layer(device, count=count, hidden=32, inner=16)
    inputs = routed(device, BF16, 200, top=16, experts=count, hidden=32)
    assert_within(moe(*inputs, *weights), *ref.moe(*inputs, *values))


@pytest.mark.parametrize("types", [(torch.int32, BF16, F32), (torch.int64, F16, BF16)])
def test_types_leading_sizes_and_a_strided_out(device, types):
    (weights, values), (x, ids, shares) = layer(device), routed(device, BF16, 2, 6, top=6)
    inputs = x, ids.to(types[0])[..., ::2], shares.to(types[1])[..., 3:]
    want = ref.moe(*inputs, *values)
    got = moe(*inputs, *weights, out_dtype=types[2])
    out = torch.full((160, 6, 2), NAN, dtype=types[2], device=device).permute(2, 1, 0)
    assert moe(*inputs, *weights, out=out) is out and out.equal(got)
    assert_within(got, *want)
    assert_within(moe(*(t[1, 2] for t in inputs), *weights), *(t[1, 2] for t in want))


@pytest.mark.parametrize("precision", ["exact", "fp8"])
def test_nan_and_absent_experts_reach_no_other_token(device, precision):
    (weights, _), (x, ids, shares) = layer(device), routed(device, BF16, 600)
    ids[0], ids[1] = 2, torch.tensor([5, -1, 2**40 + 1])
    want = moe(x, ids, shares, *weights, precision=precision)
    x[0, 7], shares[1] = NAN, INF
    got = moe(x, ids, shares, *weights, precision=precision)
    assert got[0].isnan().all() and not got[1].any() and got[1:].equal(want[1:])


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_fp8_precision_stays_near_each_tokens_result(device, name):
    weights, values = layer(device, name, hidden=512, inner=256)
    x, ids, shares = routed(device, BF16, 700, hidden=512)
    want = ref.moe(x, ids, shares.abs(), *values)[0]
    error = moe(x, ids, shares.abs(), *weights, precision="fp8") - want
    assert (error.norm(dim=1) <= (0.01 if device == "cpu" else 0.15) * want.norm(dim=1)).all()


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [2, 300, 2500])
@pytest.mark.parametrize("precision", ["exact", "fp8"])
def test_one_graph_serves_any_routing(tokens, precision):
    """Even, one expert, no local expert, and ids on both sides of the shard."""
    (weights, values), (x, ids, shares) = layer("cuda"), routed("cuda", BF16, tokens)
    call = partial(moe, x, ids, shares, *weights, precision=precision)
    graph, out = ref.captured(call)
    for low, high in ((0, 5), (3, 4), (5, 6), (-1, 6)):
        ids.random_(low, high)
        x.normal_()
        out.fill_(NAN)
        graph.replay()
        assert out.equal(call())
        if precision == "exact":
            assert_within(out, *ref.moe(x, ids, shares, *values))


def test_refusals_write_nothing(device):
    (gate, up, down), (x, ids, shares) = layer(device)[0], routed(device, F16, 4)
    good = {"x": x, "expert_ids": ids, "expert_weights": shares, "gate": gate, "up": up}
    out = torch.full_like(x, 7)
    for error, message, change in [
        (ValueError, "expert_ids has shape", {"expert_ids": ids[1:]}),
        (TypeError, "expert_ids has type", {"expert_ids": shares, "expert_weights": ids}),
        (TypeError, "up is of type NoneType", {"up": None}),
        (ValueError, "gate has shape", {"gate": ref.random_nvfp4(device, 96, 160)[0]}),
        (ValueError, "down", {"down": up}),
        (ValueError, "gate_bias", {"gate": None, "gate_bias": randn(device, F16, 5, 96)}),
        (ValueError, "first_expert", {"first_expert": -1}),
        (ValueError, "total_experts", {"total_experts": 4}),
        (ValueError, "precision", {"precision": None}),
        (NotImplementedError, "gradient", {"expert_weights": shares.clone().requires_grad_()}),
    ]:
        with pytest.raises(error, match=message):
            moe(**good | {"down": down, "out": out} | change)
    assert (out == 7).all()
