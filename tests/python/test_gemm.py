"""`gemm` in every format and precision against fp64. test_nvfp4_gemm.py has the operands' forms."""

import pytest
import torch

import reference as ref
from reference import assert_product, gated, ints, product, randn, random_weight
from tilefish import ClampedSiLU, gemm, variants

F16, BF16, F32, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


@pytest.mark.parametrize(("m", "n", "k"), [(1, 100, 96), (130, 7, 288), (64, 256, 512), (0, 8, 32)])
def test_plain(device, dtype, scheme, m, n, k):
    a, bias = randn(device, dtype, m, k), randn(device, F32, n)
    b, values = random_weight(scheme, device, n, k)
    out = gemm(a, b, bias=bias)
    assert out.dtype == dtype
    assert_product(out, *product(a, values, bias))


@pytest.mark.parametrize(
    "activation", ["silu", "gelu_tanh", "relu_squared", ClampedSiLU(), ClampedSiLU(0.5, 2.0, -3.0)]
)
def test_gated_with_biases(device, scheme, activation):
    a, (bias, bias2) = randn(device, BF16, 2, 35, 160), 3 * randn(device, F16, 2, 100)
    (b, w), (b2, w2) = (random_weight(scheme, device, 100, 160, global_scale=s) for s in (0.1, 0.3))
    out = gemm(a, b, b2=b2, bias=bias, bias2=bias2, activation=activation, out_dtype=F32)
    assert_product(out, *gated(a, w, w2, activation, bias, bias2))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "relu_squared"])
def test_an_activation_with_no_gate(device, activation):
    a, bias = randn(device, F16, 9, 64), randn(device, F32, 40)
    b, w = random_weight("mxfp4", device, 40, 64)
    out = gemm(a, b, bias=bias, activation=activation, activate=True)
    assert_product(out, *ref.activated(*product(a, w, bias), activation))


def test_grouped_with_a_bias_for_each_group(device, dtype, scheme):
    a, ends, biases = randn(device, dtype, 140, 96), [0, 3, 3, 133], randn(device, F32, 2, 4, 72)
    b, w = random_weight(scheme, device, 4, 72, 96, global_scale=[0.1, 0.2, 0.3, 0.4])
    b2, w2 = random_weight(scheme, device, 4, 72, 96)
    out = gemm(a, b, b2=b2, bias=biases[0], bias2=biases[1], ends=ints(device, ends))
    want = ref.grouped(a, ends, lambda rows, g: gated(rows, w[g], w2[g], "silu", *biases[:, g]))
    assert_product(out, *want)


def test_only_the_second_bias_has_leading_sizes(device):
    a, bias2 = randn(device, F16, 2, 3, 5, 32), randn(device, F32, 2, 3, 20)
    b, w = random_weight("int4", device, 20, 32)
    assert_product(gemm(a, b, b2=b, bias2=bias2), *gated(a, w, w, bias2=bias2[..., None, :]))


@pytest.mark.parametrize("scale_shape", [None, (2, 70), (2, 70, 1)])
def test_fp8_rows_are_exact_unless_asked(device, scheme, scale_shape):
    a = (50 * randn(device, F32, 2, 70, 160)).to(FP8)
    scale = torch.rand(scale_shape, device=device) if scale_shape else None
    b, w = random_weight(scheme, device, 50, 160)
    out = gemm(a, b, a_scale=scale)
    assert out.dtype == BF16
    assert_product(out, *product(a.double() * (scale.view(2, 70, 1) if scale_shape else 1), w))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4"])
@pytest.mark.parametrize("m", [1, 77, 4100])
def test_fp8_precision_is_exact_or_rounds_by_the_rule(device, dtype, name, m):
    a = randn(device, dtype, m, 1056) * torch.rand(m, 1, device=device, dtype=dtype)
    plain = ref.random_plain(name, device, 40 if device == "cpu" else 4104, 1056)
    out = gemm(a, plain.prepack("fp8"), precision="fp8", out_dtype=F32)
    want, size = product(a, ref.values_of(plain))
    may_round = name != "int4" and any(v.startswith("sm90") for v in variants("gemm", device))
    if may_round and (m > 4000 or (out - want).norm() > 1e-3 * want.norm()):
        want, size = product(ref.rows_in_fp8(a), ref.weights_in_fp8(plain))
        size = size * 2**-9 / 4e-6  # each product is cut to 14 bits of the running sum
    assert_product(out, want, size)


def test_refusals_write_nothing(device):
    a, out = randn(device, F16, 4, 32), torch.full((4, 8), 7, dtype=F16, device=device)
    b, other = (random_weight(name, device, 8, 32)[0] for name in ("mxfp4", "int4"))
    scale = torch.ones(4, device=device)
    for error, message, options in [
        (ValueError, "precision is 'fp4'", {"precision": "fp4"}),
        (ValueError, "expected b2 or activate", {"activation": "gelu_tanh"}),
        (ValueError, "b2", {"b2": other}),
        (TypeError, "b2 is of type Tensor", {"b2": a}),
        (ValueError, "bias2", {"bias2": out[0].clone()}),
        (ValueError, "a_scale", {"a_scale": scale}),
        (ValueError, "a_scale has shape", {"a_scale": scale[1:]}),
        (ValueError, "limit", {"b2": b, "activation": ClampedSiLU(limit=-1.0)}),
        (TypeError, "slope", {"b2": b, "activation": ClampedSiLU("steep")}),
    ]:
        with pytest.raises(error, match=message):
            gemm(a, b, out=out, **options)
    with pytest.raises(TypeError, match="a is of type MXFP4"):
        gemm(b, b)
    assert (out == 7).all()
