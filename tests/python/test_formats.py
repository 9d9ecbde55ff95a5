"""What matrices of every format share, and the quantisers for MXFP4 and INT4."""

import copy
import pickle
from itertools import product

import pytest
import torch

import reference as ref
from reference import INF, NAN, SCHEMES, randn, random_bytes, random_plain, values_of
from tilefish import INT4, MXFP4, NVFP4, Quantized, quantize

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
LAYOUTS = [*product(SCHEMES, ["plain", "prepacked"]), ("nvfp4", "blocked")]


def laid_out(x, layout):
    return x.prepack() if layout == "prepacked" else x.unpack(layout)


def same_parts(x, y):
    x, y = x.state_dict(), y.state_dict()
    return x.keys() == y.keys() and all(x[key].cpu().equal(y[key].cpu()) for key in x)


@pytest.mark.parametrize("shape", [(100, 96), (3, 13, 288), (2, 2, 5, 32), (0, 32)])
def test_a_prepack_loses_nothing(device, scheme, shape):
    x = random_plain(scheme, device, *shape)
    packed = x.prepack("fp8")
    assert type(packed) is type(x) and packed.shape == shape
    assert (packed.layout, packed.scales) == ("prepacked_v2", None)
    assert same_parts(packed.unpack(), x)
    for matrix in (x, packed):
        for dtype in (F16, BF16, F32):
            assert matrix.dequantize(dtype).equal(values_of(x).to(dtype))


@pytest.mark.parametrize("global_scale", [0.5, [0.5, 2.0]])
@pytest.mark.parametrize("scheme, layout", LAYOUTS)
def test_store_and_reload_on_another_device(device, scheme, layout, global_scale, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    plain = random_plain(scheme, "cpu", 2, 70, 160, global_scale=global_scale)
    x = laid_out(plain, layout)
    state = safetensors.load(safetensors.save(x.state_dict()))
    torch.save(x, tmp_path / "weights.pt")
    with torch.serialization.safe_globals([type(x)]):
        twins = [torch.load(tmp_path / "weights.pt", weights_only=True)]
    twins += [kind.from_state_dict(state) for kind in (Quantized, type(x))]
    for twin in (*twins, pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert repr(twin) == repr(x)
        assert twin.to(device).dequantize().double().cpu().equal(values_of(plain))


def test_the_state_of_another_format_is_refused():
    state = random_plain("mxfp4", "cpu", 8, 32).state_dict()
    with pytest.raises(ValueError, match="state holds MXFP4; expected NVFP4"):
        NVFP4.from_state_dict(state)
    with pytest.raises(NotImplementedError, match=r"scheme is \[9, 0, 0, 0\]"):
        Quantized.from_state_dict(state | {"scheme": torch.tensor([9, 0, 0, 0])})
    with pytest.raises(NotImplementedError, match="layout is 2"):
        MXFP4.from_state_dict(state | {"layout": torch.tensor(2)})


@pytest.mark.parametrize("scheme, layout", LAYOUTS)
def test_section_and_stack(device, scheme, layout):
    a, b = (random_plain(scheme, device, 24, 288, global_scale=scale) for scale in (0.5, 2.0))
    both = Quantized.stack([laid_out(a, layout), b])
    assert values_of(both).equal(torch.stack([values_of(a), values_of(b)]))
    count, size = a.scales.shape[-1], {"nvfp4": 16, "mxfp4": 32}.get(scheme) or a.group_size or 288
    part = laid_out(a, layout).section(slice(3, 9), slice(count // 2, None))
    assert values_of(part).equal(values_of(a)[3:9, count // 2 * size :])
    other = random_plain("mxfp4" if scheme == "nvfp4" else "nvfp4", device, 24, 288)
    with pytest.raises(ValueError, match="expected one format"):
        Quantized.stack([a, other])
    with pytest.raises(ValueError, match="matrices has the shapes"):
        type(a).stack([a, b.section(slice(8))])


def test_sections_of_inner_blocks_and_of_every_other():
    x = random_plain("mxfp4", "cpu", 4, 128)
    assert values_of(x.section(blocks=slice(1, 3))).equal(values_of(x)[:, 32:96])
    want = values_of(x).view(4, 4, 32)[:, ::2].flatten(1)
    assert values_of(x.section(blocks=slice(None, None, 2))).equal(want)
    with pytest.raises(ValueError, match="the last is short"):
        random_plain("int4", "cpu", 4, 288).section(blocks=slice(None, None, 2))


def test_mxfp4_follows_the_rule(device):
    x = torch.randn(2, 30, 3, 32) * (60 * torch.rand(2, 30, 3, 1) - 30).exp2()
    got = quantize(x.flatten(-2).to(device), "mxfp4").to("cpu")
    power = (x.double().abs().amax(-1, keepdim=True) / 7).log2().ceil()
    scaled = (x / power.exp2()).clamp(-6, 6)
    step = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    assert got.scales.equal((power[..., 0] + 127).to(torch.uint8))
    assert values_of(got).equal(((scaled / step).round() * step * power.exp2()).flatten(-2))


@pytest.mark.parametrize("name", [name for name in SCHEMES if name.startswith("int4")])
def test_int4_follows_the_rule(device, name):
    x, options = randn("cpu", F32, 2, 30, 256) + 1, SCHEMES[name][1]
    got = quantize(x.to(device), "int4", **options).to("cpu")
    assert got.scales.dtype == options.get("scale_dtype", F16)
    assert got.group_size == options.get("group_size", 128)
    groups, scales = x.unflatten(-1, (-1, got.group_size or 256)), got.scales.float()[..., None]
    if got.zeros is None:
        step, zeros = groups.abs().amax(-1) / 7.5, 8
    else:
        low, zeros = groups.amin(-1).clamp(max=0), got.zeros[..., None]
        step = (groups.amax(-1).clamp(min=0) - low) / 15
        ref.assert_within(got.zeros, -low / scales[..., 0], 0.501)
    ref.assert_within(got.scales, step, torch.finfo(got.scales.dtype).eps * step)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    assert ref.nibbles(got.data).equal(codes.flatten(-2).int())


def test_blocks_that_are_not_finite_are_marked(device, scheme):
    name, options = SCHEMES[scheme]
    x = randn(device, F32, 3, 256)
    x[0, 3], x[1, 200] = NAN, -INF
    spoiled = quantize(x, name, **options).prepack().dequantize().isnan()
    assert spoiled[0, :16].all() and spoiled[1, 192:208].all() and not spoiled[2].any()


def test_refusals():
    data, scales, x = random_bytes("cpu", 4, 64), torch.ones(4, 1, dtype=F16), torch.ones(4, 48)
    for error, message, make in [
        (TypeError, "only a base", Quantized),
        (ValueError, "format is 'fp4'", lambda: quantize(x, "fp4")),
        (ValueError, "multiple of 32", lambda: quantize(x, "mxfp4")),
        (TypeError, "group_size", lambda: quantize(x, "nvfp4", group_size=32)),
        (ValueError, "group_size is 48", lambda: quantize(x, "int4", group_size=48)),
        (ValueError, "scales has shape", lambda: INT4(data, scales, group_size=64)),
        (TypeError, "scales have type", lambda: INT4(data, scales.float())),
        (TypeError, "zeros has type", lambda: INT4(data, scales, zeros=scales)),
        (ValueError, "zeros has shape", lambda: INT4(data, scales, zeros=data)),
        (TypeError, "scales has type", lambda: MXFP4(data, scales.to(torch.float8_e4m3fn))),
        (TypeError, "rows is of type int", lambda: INT4(data[None], scales[None]).section(1)),
        (ValueError, "precision is 'fp4'", lambda: INT4(data, scales).prepack("fp4")),
        (ValueError, "scale_layout is 'blocked'", lambda: INT4(data, scales).unpack("blocked")),
    ]:
        with pytest.raises(error, match=message):
            make()
