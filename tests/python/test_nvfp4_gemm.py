"""The plain, gated and grouped NVFP4 products against fp64."""

import pytest
import torch

import reference as ref
from reference import NAN, assert_product, gated, ints, product, randn, random_bytes, random_nvfp4
from tilefish import NVFP4, nvfp4_dual_gemm, nvfp4_gemm, nvfp4_grouped_gemm

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
LAYOUTS = ["plain", "blocked", "prepacked"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 100, 48), (130, 7, 272), (64, 256, 512)])
def test_gemm(device, dtype, layout, m, n, k):
    a = randn(device, dtype, m, k)
    b, values = random_nvfp4(device, n, k, layout=layout)
    out = nvfp4_gemm(a, b)
    assert out.dtype == dtype
    assert_product(out, *product(a, values))


@pytest.mark.parametrize("prepack", [False, True])
def test_every_code_with_every_finite_scale_is_exact(device, dtype, prepack):
    codes = torch.tensor([[0x10 + 0x22 * i for i in range(8)]] * 254, dtype=torch.uint8)
    scales = torch.tensor([[s] for s in range(256) if s & 0x7F != 0x7F], dtype=torch.uint8)
    b = NVFP4(codes, scales).to(device)
    b = b.prepack() if prepack else b
    want = ref.decode(codes, scales)
    identity = torch.eye(16, dtype=dtype).to(device)
    assert torch.equal(b.dequantize(dtype).cpu().double(), want)
    assert torch.equal(nvfp4_gemm(identity, b).cpu().double(), want.T)


@pytest.mark.parametrize("out_dtype", [F16, BF16, F32])
@pytest.mark.parametrize("bias_dtype", [BF16, F32])
def test_bias_and_output_type(device, out_dtype, bias_dtype):
    a, bias = randn(device, F16, 9, 64), randn(device, bias_dtype, 50)
    b, values = random_nvfp4(device, 50, 64)
    out = nvfp4_gemm(a, b, bias=bias, out_dtype=out_dtype)
    want, size = product(a, values)
    assert out.dtype == out_dtype
    assert_product(out, want + bias.double(), size)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [(), (2,), (2, 2)])
def test_nvfp4_activations(device, layout, batch):
    a, a_values = random_nvfp4(device, *batch, 33, 80, layout=layout)
    b, b_values = random_nvfp4(device, 70, 80)
    out = nvfp4_gemm(a, b)
    assert out.dtype == F16
    assert_product(out, *product(a_values, b_values))


@pytest.mark.parametrize(
    ("a_shape", "b_batch", "bias_batch"),
    [
        ((), (), ()),
        ((2, 3, 5), (), ()),
        ((3, 5), (), (3,)),
        ((5,), (3,), ()),
        ((3, 5), (3,), (3,)),
        ((2, 3, 5), (2, 3), (2, 3)),
    ],
)
def test_leading_dimensions(device, a_shape, b_batch, bias_batch):
    a, bias = randn(device, F16, *a_shape, 32), randn(device, F32, *bias_batch, 20)
    b, values = random_nvfp4(device, *b_batch, 20, 32, global_scale=torch.rand(b_batch) + 0.5)
    want, size = product(a, values)
    want = want + (bias[..., None, :] if bias_batch else bias).double()
    assert_product(nvfp4_gemm(a, b, bias=bias), want, size)
    reversed_dims = list(range(want.dim()))[::-1]
    out = a.new_full(want.shape[::-1], NAN).permute(reversed_dims)
    assert nvfp4_gemm(a, b, bias=bias, out=out) is out
    assert_product(out, want, size)


@pytest.mark.parametrize("strides", [(0, 8, 1), (4, 8, 1)])
def test_a_batched_out_that_overlaps_itself_is_refused(device, strides):
    a, memory = randn(device, F16, 2, 3, 32), torch.full((48,), 7, dtype=F16, device=device)
    with pytest.raises(ValueError, match=r"out .* overlaps? itself"):
        nvfp4_gemm(a, random_nvfp4(device, 8, 32)[0], out=memory.as_strided((2, 3, 8), strides))
    assert (memory == 7).all()


def test_strided_operands(device):
    b, values = random_nvfp4(device, 40, 96)
    rows = NVFP4(b.data[::2, :24], b.scales[::2, :3], b.global_scale)
    columns = NVFP4(rows.data.T.contiguous().T, rows.scales.T.contiguous().T, b.global_scale)
    for a in (randn(device, F16, 48, 9).T, randn(device, F16, 9, 51)[:, 3:]):
        for weights in (rows, columns):
            frame = a.new_full((9, 23), NAN)
            out = nvfp4_gemm(a, weights, out=frame[:, 1:21])
            assert_product(out, *product(a, values[::2, :48]))
            assert frame.isnan().sum() == 9 * 3


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_each_global_scale_applies_before_the_gate(device, dtype, activation):
    a = 8 * randn(device, dtype, 70, 208)
    b1, w1 = random_nvfp4(device, 100, 208, global_scale=0.01)
    b2, w2 = random_nvfp4(device, 100, 208, global_scale=torch.tensor(0.1, device=device))
    out = nvfp4_dual_gemm(a, b1, b2, activation=activation)
    assert_product(out, *gated(a, w1, w2, activation))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ends", [[0, 3, 3, 133], [0, 0, 0, 0], [70, 71, 72, 140]])
def test_grouped(device, dtype, layout, ends):
    a = randn(device, dtype, 140, 80)
    b1, w1 = random_nvfp4(device, 4, 72, 80, global_scale=[0.1, 0.2, 0.3, 0.4], layout=layout)
    b2, w2 = random_nvfp4(device, 4, 72, 80, layout=layout)
    out = nvfp4_grouped_gemm(a, b1, ints(device, ends))
    assert_product(out, *ref.grouped(a, ends, lambda rows, g: product(rows, w1[g])))
    out = nvfp4_grouped_gemm(a, b1, ints(device, ends), b2=b2, activation="gelu_tanh")
    assert_product(
        out, *ref.grouped(a, ends, lambda rows, g: gated(rows, w1[g], w2[g], "gelu_tanh"))
    )


def test_grouped_nvfp4_activations_with_a_scale_per_group(device):
    ends, scales = [10, 10, 37], [0.5, 1.0, 2.0]
    a, values = random_nvfp4(device, 40, 64, global_scale=1.0)
    b, w = random_nvfp4(device, 3, 24, 64)
    out = nvfp4_grouped_gemm(NVFP4(a.data, a.scales, scales), b, ints(device, ends), out_dtype=F32)
    assert_product(out, *ref.grouped(values, ends, lambda rows, g: product(rows * scales[g], w[g])))


def contest_operand(device, rows, k):
    """As GPU MODE's dual problem draws them: magnitudes up to 1.5, scales uniform in [0, 1)."""
    data = random_bytes(device, rows, k // 2) & 0xBB
    scales = torch.rand(rows, k // 16, device=device).to(torch.float8_e4m3fn).view(torch.uint8)
    return NVFP4(data, scales), ref.decode(data, scales)


CONTEST_SHAPES = [(256, 4096, 7168), (512, 4096, 7168), (256, 3072, 4096), (512, 3072, 7168)]


@pytest.mark.parametrize(
    ("where", "shape"),
    [
        ("cpu", (64, 256, 4096)),
        *(pytest.param("cuda", shape, marks=pytest.mark.cuda) for shape in CONTEST_SHAPES),
    ],
)
def test_dual_gemm_is_within_1e_3_on_every_element(where, shape):
    m, n, k = shape
    (a, x), (b1, w1), (b2, w2) = (contest_operand(where, rows, k) for rows in (m, n, n))
    want, _ = gated(x, w1, w2)
    for operands in ((x.half(), b1, b2), (x.half(), b1.prepack(), b2.prepack()), (a, b1, b2)):
        ref.assert_within(nvfp4_dual_gemm(*operands), want, 1e-3 + 1e-3 * want.abs())


def test_refusals_write_nothing(device):
    a, out = randn(device, F16, 4, 32), torch.full((4, 8), 7, dtype=F16, device=device)
    b, stack = random_nvfp4(device, 8, 32)[0], random_nvfp4(device, 2, 8, 32)[0]
    with pytest.raises(ValueError, match="16"):
        nvfp4_gemm(a[:, :16], b, out=out)
    with pytest.raises(TypeError, match="b is of type Tensor"):
        nvfp4_gemm(a, a, out=out)
    with pytest.raises(ValueError, match="out has shape"):
        nvfp4_gemm(a[:3], b, out=out)
    with pytest.raises(ValueError, match="out_dtype"):
        nvfp4_gemm(a, b, out=out, out_dtype=F32)
    with pytest.raises(ValueError, match="bias"):
        nvfp4_gemm(a, b, bias=a[0], out=out)
    with pytest.raises(ValueError, match="activation is 'relu'"):
        nvfp4_dual_gemm(a, b, b, activation="relu", out=out)
    with pytest.raises(ValueError, match="b2"):
        nvfp4_dual_gemm(a, b, stack, out=out)
    with pytest.raises((ValueError, NotImplementedError), match="b2"):
        nvfp4_dual_gemm(a, b, b.prepack(), out=out)
    with pytest.raises(ValueError, match="ends"):
        nvfp4_grouped_gemm(a, stack, ints(device, [1, 4]).long(), out=out)
    with pytest.raises(ValueError, match="groups"):
        nvfp4_grouped_gemm(a, b, ints(device, [4]), out=out)
    with pytest.raises(ValueError, match="leading sizes"):
        nvfp4_gemm(a.expand(3, 4, 32), stack)
    assert (out == 7).all()
