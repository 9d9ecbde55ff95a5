"""Each checkpoint dialect's config and tensors, against an independent packer."""

import pytest
import torch

from packing import random_layer, settings
from tilefish.dialects import DIALECTS, dialects_of

INT4_KINDS = ("compressed-int4", "gptq", "gptq_v2", "awq")
FP4_KINDS = ("modelopt", "modelopt-stacked", "compressed-nvfp4", "compressed-mxfp4", "gpt-oss")


def read(config, tensors):
    tensors = {f"layer.{name}": x for name, x in tensors.items()}
    types = {name: x.dtype for name, x in tensors.items()}
    (dialect,) = (d for d in dialects_of(config) if d.holds(types, "layer."))
    return dialect.matrix(tensors, "layer.")


@pytest.mark.parametrize("shape", [(24, 64), (3, 24, 64)])
@pytest.mark.parametrize("kind", FP4_KINDS)
def test_fp4(kind, shape):
    tensors, values = random_layer(kind, shape)
    found = read(settings(kind), tensors).dequantize().double()
    torch.testing.assert_close(found, values, rtol=3e-7, atol=0)


@pytest.mark.parametrize("shape", [(24, 256), (3, 24, 256)])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 128, None])
@pytest.mark.parametrize("kind", INT4_KINDS)
def test_int4(kind, group, symmetric, shape, dtype):
    tensors, values = random_layer(kind, shape, group=group, symmetric=symmetric, dtype=dtype)
    matrix = read(settings(kind, group, symmetric), tensors)
    assert matrix.dequantize().double().equal(values)
    assert (matrix.zeros is None) == (symmetric and kind != "awq")


def test_a_short_last_group():
    tensors, values = random_layer("gptq", (8, 192), group=128)
    assert read(settings("gptq", 128), tensors).dequantize().double().equal(values)


def test_words_as_compressed_tensors_packs_them():
    pack = pytest.importorskip("compressed_tensors.compressors").pack_to_int32
    codes, zeros = (torch.randint(-8, 8, (20, k), dtype=torch.int8) for k in (64, 2))
    scales = torch.rand(20, 2).half()
    tensors = {"weight_packed": pack(codes, 4), "weight_scale": scales}
    tensors["weight_zero_point"] = pack(zeros, 4, packed_dim=0)
    values = (codes - zeros.repeat_interleave(32, 1)) * scales.float().repeat_interleave(32, 1)
    assert read(settings("compressed-int4", 32, False), tensors).dequantize().equal(values)


def test_mixed_precision_tells_layers_apart_by_type():
    kinds = [kind for kind in FP4_KINDS + INT4_KINDS if kind.startswith("compressed")]
    groups = {
        k: settings(k)["config_groups"]["0"] | {"format": settings(k)["format"]} for k in kinds
    }
    groups["fp8"] = {"weights": {"type": "float", "num_bits": 8}, "format": "float-quantized"}
    config = settings(kinds[0]) | {"format": "mixed-precision", "config_groups": groups}
    for kind in kinds:
        assert kind.endswith(read(config, random_layer(kind, (8, 64))[0]).format)
    fp8 = {"weight": torch.float8_e4m3fn, "weight_scale": torch.float32}
    assert not any(dialect.holds(fp8) for dialect in DIALECTS)


@pytest.mark.parametrize(
    "config, message",
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        (settings("gptq") | {"bits": 8}, "bits is 8"),
        (settings("gptq") | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (settings("awq") | {"version": "GEMV"}, "version is 'gemv'"),
        (settings("awq", 16), "group_size is 16"),
        (settings("compressed-int4", 256), "group_size is 256"),
        (settings("compressed-int4") | {"transform_config": {"a": 1}}, "transform_config is set"),
    ],
)
def test_other_schemes_are_refused(config, message):
    with pytest.raises(NotImplementedError, match=message):
        dialects_of(config)


@pytest.mark.parametrize(
    "kind, part, change, error, message",
    [
        ("gptq", "g_idx", lambda x: x.flip(0), NotImplementedError, "reorders the columns"),
        ("gptq", "g_idx", lambda x: x[:32], ValueError, "has shape"),
        ("gptq", "qzeros", lambda x: x + 1, ValueError, "is not the symmetric 8"),
        ("awq", "qzeros", lambda x: x[:1], ValueError, "has shape"),
        ("awq", "scales", lambda x: x / 0, ValueError, "is not finite"),
        ("awq", "scales", lambda x: x.repeat(2, 1), NotImplementedError, "has 4 groups"),
        ("compressed-int4", "weight_shape", lambda x: x // 2, ValueError, r"is \[8, 32\]"),
        ("compressed-mxfp4", "weight_scale", lambda x: x | 255, ValueError, "is NaN"),
        ("gpt-oss", "_blocks", lambda x: x.flatten(-2), ValueError, "has shape"),
    ],
)
def test_bad_tensors_are_refused_by_name(kind, part, change, error, message):
    tensors = random_layer(kind, (16, 64))[0]
    with pytest.raises(error, match=f"layer.{part}(, transposed,)? {message}"):
        read(settings(kind), tensors | {part: change(tensors[part])})
