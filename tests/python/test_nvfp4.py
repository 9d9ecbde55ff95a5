"""The NVFP4 container and the quantiser."""

import copy
import hashlib
from pathlib import Path

import pytest
import torch

import reference as ref
import tilefish
from reference import INF, NAN, randn, random_bytes, random_nvfp4
from tilefish import NVFP4, quantize_nvfp4

LAYOUTS = ["plain", "blocked", "prepacked"]
FLOATS = [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(100, 48), (3, 130, 272), (2, 2, 5, 16), (0, 32)])
def test_dequantize(device, layout, shape):
    x, values = random_nvfp4(device, *shape, layout=layout)
    assert x.shape == shape
    assert x.device.type == device
    for dtype in FLOATS:
        assert torch.equal(x.dequantize(dtype), values.to(dtype))


@pytest.mark.parametrize("form", [list, torch.tensor, lambda x: torch.tensor(x).view(3, 1, 1)])
def test_one_global_scale_per_matrix(device, form):
    x, values = random_nvfp4(device, 3, 8, 32, global_scale=form([0.5, 4.0, 0.125]))
    assert torch.equal(x.dequantize().double(), values)


def test_typed_data_and_scales(device):
    x, values = random_nvfp4(device, 8, 32)
    scales = x.scales.view(torch.float8_e4m3fn)
    data = x.data.view(getattr(torch, "float4_e2m1fn_x2", torch.uint8))
    assert torch.equal(NVFP4(data, scales, x.global_scale).dequantize().double(), values)


def test_unpack_undoes_prepack(device):
    data, scales = random_bytes(device, 2, 130, 136), random_bytes(device, 2, 130, 17)
    packed = NVFP4(data, scales, [2.0, 3.0]).prepack()
    assert (packed.layout, packed.scales) == ("prepacked_v2", None)
    plain, blocked = packed.unpack(), packed.unpack("blocked")
    assert torch.equal(plain.data, data)
    assert torch.equal(plain.scales, scales)
    assert torch.equal(blocked.scales, ref.blocked(scales))
    assert plain.global_scale.tolist() == [2.0, 3.0]


def test_prepack_takes_no_more_room():
    x, _ = random_nvfp4("cpu", 256, 512)
    assert x.prepack().nbytes == x.nbytes == 256 * 512 * 9 // 16


def test_a_pickle_of_version_1_still_opens():
    """The file must never be made anew. It also pins the class's module and the state's keys."""
    with torch.serialization.safe_globals([NVFP4]):
        stored = torch.load(Path(__file__).with_name("prepacked_v1.pt"), weights_only=True)
    plain = stored.unpack()
    assert stored.layout == "prepacked_v1" and float(stored.global_scale) == 0.5
    assert plain.data.flatten().tolist() == [37 * i % 256 for i in range(64)]
    assert plain.scales.view(torch.uint8).tolist() == [[52, 53], [54, 55], [56, 57], [58, 59]]


def test_a_parameter_as_global_scale_is_copied_by_value():
    x, values = random_nvfp4("cpu", 8, 32, global_scale=0.5)
    x = NVFP4(x.data, x.scales, torch.nn.Parameter(torch.tensor(0.5)))
    assert torch.equal(copy.deepcopy(x).dequantize().double(), values)


@pytest.mark.parametrize("global_scale", [0.5, [0.5]])
def test_state_ignores_the_default_device(global_scale):
    x = random_nvfp4("cpu", 8, 32, global_scale=global_scale)[0]
    with torch.device("meta"):
        assert x.state_dict()["global_scale"].item() == 0.5


def test_reload_refuses_an_unknown_layout_and_damage():
    state = random_nvfp4("cpu", 8, 32, layout="prepacked")[0].state_dict()
    with pytest.raises(NotImplementedError, match="layout is 99"):
        NVFP4.from_state_dict(state | {"layout": torch.tensor(99)})
    with pytest.raises(ValueError, match="data has shape"):
        NVFP4.from_state_dict(state | {"data": state["data"][:-16]})
    with pytest.raises(ValueError, match="'layout'"):
        NVFP4.from_state_dict({"data": state["data"]})
    with pytest.raises(TypeError, match="shape is of type list"):
        NVFP4.from_state_dict(state | {"shape": [8, 32]})
    for key in ("layout", "shape"):
        for damaged in (state[key].half(), state[key][None]):
            with pytest.raises(ValueError, match=f"{key} is .* expected integers"):
                NVFP4.from_state_dict(state | {key: damaged})


def test_constructor_refusals():
    data, scales = random_bytes("cpu", 2, 128, 32), random_bytes("cpu", 2, 128, 4)
    with pytest.raises(ValueError, match="232"):
        NVFP4(random_bytes("cpu", 4, 116), random_bytes("cpu", 4, 15))
    with pytest.raises(ValueError, match="scales has shape"):
        NVFP4(data, ref.blocked(scales))
    with pytest.raises(ValueError, match="scales has shape"):
        NVFP4(data, scales.mT, scale_layout="blocked")
    with pytest.raises(ValueError, match="scale_layout is 'swizzled'"):
        NVFP4(data, scales, scale_layout="swizzled")
    with pytest.raises(TypeError, match="scales has type"):
        NVFP4(data, scales.half())
    with pytest.raises(ValueError, match="global_scale has 3 values"):
        NVFP4(data, scales, [1, 2, 3])
    with pytest.raises(TypeError, match="global_scale"):
        NVFP4(data, scales, None)
    with pytest.raises(TypeError, match=r"global_scale has type torch\.complex64"):
        NVFP4(data, scales, torch.tensor(1j))


def quantized_values(x, global_scale):
    """The quantiser's rule in fp32 on the CPU, as (block scales, values of the codes)."""
    blocks = x.cpu().float().unflatten(-1, (-1, 16))
    amax = blocks.abs().amax(-1, keepdim=True)
    scales = (amax / 6 / global_scale).clamp(2**-9, 448).where(amax > 0, 1).to(torch.float8_e4m3fn)
    scaled = (blocks / (scales.float() * global_scale)).clamp(-6, 6)
    step = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return scales.view(torch.uint8)[..., 0], ((scaled / step).round() * step).flatten(-2)


def wide_range(dtype, *shape):
    """Blocks of very different sizes, some of them zero."""
    sizes = 2 ** (24 * torch.rand(*shape[:-1], shape[-1] // 16, 1) - 20)
    sizes = sizes * (torch.rand_like(sizes) > 0.05)
    return (torch.randn(*sizes.shape[:-1], 16) * sizes).flatten(-2).to(dtype)


@pytest.mark.parametrize("global_scale", [None, 0.003, 1.0])
@pytest.mark.parametrize("x_type", FLOATS)
def test_quantize_follows_the_rule(device, x_type, global_scale):
    x = wide_range(x_type, 2, 130, 272)
    result = quantize_nvfp4(x.to(device), global_scale).to("cpu")
    used = torch.as_tensor(result.global_scale)
    found = x.float().abs().amax((1, 2)) / torch.tensor(6.0 * 448)
    assert torch.equal(used, found if global_scale is None else torch.tensor(global_scale))
    scales, codes = quantized_values(x, used.view(-1, 1, 1, 1))
    assert torch.equal(result.scales, scales)
    assert torch.equal(ref.decode(result.data, torch.full_like(scales, 0x38)), codes.double())
    blocked = quantize_nvfp4(x.to(device), global_scale, scale_layout="blocked")
    assert torch.equal(blocked.scales.cpu(), ref.blocked(scales))


def test_quantize_rounds_ties_to_even(device):
    x = torch.tensor([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2], device=device)
    assert quantize_nvfp4(x, 1.0).dequantize().tolist() == [[6, 0, 1, 1, 2, 2, 4, 4] * 2]


def test_quantize_marks_blocks_that_are_not_finite(device):
    x = randn(device, torch.float32, 3, 32)
    x[0, 3], x[1, 20] = NAN, -INF
    spoiled = quantize_nvfp4(x).dequantize().isnan().view(3, 2, 16)
    assert spoiled.sum(-1).tolist() == [[16, 0], [0, 16], [0, 0]]


def test_quantize_copies_a_transposed_input(device):
    x = randn(device, torch.float16, 48, 20).T
    assert torch.equal(quantize_nvfp4(x).data, quantize_nvfp4(x.contiguous()).data)


def test_quantize_refusals(device):
    x = randn(device, torch.float16, 4, 232)
    with pytest.raises(ValueError, match="232"):
        quantize_nvfp4(x)
    with pytest.raises(ValueError, match="global_scale"):
        quantize_nvfp4(x[:, :32], 0.0)
    with pytest.raises(ValueError, match="rows, K"):
        quantize_nvfp4(x[0, :32])


@pytest.mark.cuda
@pytest.mark.parametrize("x_type", FLOATS)
def test_cpu_and_gpu_give_the_same_bits(x_type):
    x = wide_range(x_type, 2, 300, 1040)
    x[0, 0, 0], x[1, 7, 99] = NAN, INF
    on_cpu, on_gpu = quantize_nvfp4(x), quantize_nvfp4(x.cuda())
    for name in ("data", "scales", "global_scale"):
        assert torch.equal(getattr(on_cpu, name), getattr(on_gpu, name).cpu()), name
    assert torch.equal(on_cpu.prepack().data, on_gpu.prepack().data.cpu())
    values = on_cpu.dequantize(x_type), on_gpu.dequantize(x_type).cpu()
    torch.testing.assert_close(*values, rtol=0, atol=0, equal_nan=True)


def test_modelopt_checkpoint(device, samples):
    safetensors = pytest.importorskip("safetensors.torch")
    tensors = safetensors.load_file(samples / "nvfp4/modelopt_w4a16_nvfp4_v1.safetensors")
    prefix = "model.layers.0.self_attn.q_proj.weight"
    parts = [tensors[prefix + suffix] for suffix in ("", "_scale", "_scale_2")]
    weight = NVFP4(*parts).to(device)
    digest = hashlib.sha256(weight.dequantize().cpu().numpy().tobytes()).hexdigest()
    assert digest == "255c4393f1ff9a228bef639a018353e2d531459bc1a37694922f0c26318d39d5"
    a = randn(device, torch.bfloat16, 5, weight.shape[1])
    values = ref.decode(weight.data, weight.scales, weight.global_scale)
    ref.assert_product(tilefish.nvfp4_gemm(a, weight), *ref.product(a, values))
