"""Each checkpoint dialect's config and tensors, against an independent packer."""

import random
import re

import pytest
import torch

from packing import random_layer, settings
from tilefish.dialects import DIALECTS, decode_fp8, dialects_of

INT4_KINDS = ("compressed-int4", "gptq", "gptq_v2", "awq")
FP4_KINDS = ("modelopt", "modelopt-stacked", "compressed-nvfp4", "compressed-mxfp4", "gpt-oss")


def holding(config, tensors):
    return [d for d in dialects_of(config) if d.holds({n: x.dtype for n, x in tensors.items()})]


def read(config, tensors):
    (dialect,) = holding(config, tensors)
    return dialect.matrix({f"layer.{name}": x for name, x in tensors.items()}, "layer.")


def random_cases(kind, count):
    """Each is a config, a layer's tensors, and its values."""
    draw = random.Random(kind)
    for _ in range(count):
        layout = {"group": draw.choice((32, 64, 128, None)), "symmetric": draw.random() < 0.5}
        rows = draw.randint(1, 20) * (8 if kind == "awq" else 1)
        k = draw.randint(1, 20) * (32 if kind in ("compressed-mxfp4", "gpt-oss") else 16)
        shape = (*draw.choice(((), (), (3,), (1, 2))), rows, k)
        size, dtype = 10 ** draw.uniform(-3, 3), draw.choice((torch.float16, torch.bfloat16))
        layer = random_layer(kind, shape, size, dtype=dtype, extremes=True, **layout)
        yield settings(kind, **layout if kind in INT4_KINDS else {}), *layer


def assert_decodes(matrix, values):
    rounding = 3e-7 if matrix.format == "nvfp4" else 0  # of the global scale, in fp32
    torch.testing.assert_close(matrix.dequantize().double(), values, rtol=rounding, atol=0)


@pytest.mark.parametrize("kind", FP4_KINDS + INT4_KINDS)
def test_random_matrices_decode(kind):
    for config, tensors, values in random_cases(kind, 40):
        assert_decodes(read(config, tensors), values)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("kind", INT4_KINDS)
def test_symmetric_layers_keep_no_zero_points(kind, symmetric):
    tensors = random_layer(kind, (8, 64), symmetric=symmetric)[0]
    matrix = read(settings(kind, symmetric=symmetric), tensors)
    assert (matrix.zeros is None) == (symmetric and kind != "awq")


def damaged_tensors(x):
    yield from (None, x.double(), x[None], x.flatten(), x.flatten()[0], x.flatten()[:0])
    for dim, size in enumerate(x.shape):
        yield from (x.narrow(dim, 0, kept) for kept in {0, 1, size // 2, size - 1})
        yield x.index_select(dim, torch.arange(2 * size) % size)
    if x.is_floating_point():
        yield (x.float() * torch.nan).to(x.dtype)


@pytest.mark.parametrize("kind", FP4_KINDS + INT4_KINDS)
def test_a_damaged_tensor_is_refused_or_harmless(kind):
    refused = 0
    for config, tensors, values in random_cases(kind, 12):
        (dialect,) = holding(config, tensors)
        for part, whole in tensors.items():
            for x in damaged_tensors(whole):
                damaged = {
                    f"layer.{n}": y for n, y in (tensors | {part: x}).items() if y is not None
                }
                try:
                    matrix = dialect.matrix(damaged, "layer.")
                except (ValueError, NotImplementedError) as error:
                    assert str(error).startswith("layer.")
                    refused += 1
                    continue
                # Only AWQ's codes alone tell K. A loader holds that against the model's.
                if (kind, part) != ("awq", "qweight") or matrix.shape == values.shape:
                    assert_decodes(matrix, values)
    assert refused > 200


def damaged_configs(config):
    """Each has one setting changed, at any depth, and comes with that setting's key."""
    for key, value in config.items():
        yield key, {name: x for name, x in config.items() if name != key}
        for junk in (None, True, 0, -7, 64, 2.5, "", "junk", [], [1], {"a": 1}):
            yield key, config | {key: junk}
        if isinstance(value, dict):
            yield from ((own, config | {key: x}) for own, x in damaged_configs(value))


@pytest.mark.parametrize("kind", FP4_KINDS + INT4_KINDS)
def test_a_damaged_config_is_refused_or_harmless(kind):
    refused = 0
    for config, tensors, values in random_cases(kind, 4):
        for key, damaged in damaged_configs(config):
            if kind == "gptq_v2" and damaged.get("checkpoint_format") is None:
                continue  # a sound config of the first version
            try:
                found = holding(damaged, tensors)  # a loader refuses tensors that none holds
                matrix = found and read(damaged, tensors)
            except (ValueError, NotImplementedError) as error:
                # A part of the config that is replaced whole lacks a setting of its own.
                assert re.search(rf"{key}|^layer\.|^group_size is None", str(error))
                refused += 1
                continue
            if found:
                assert_decodes(matrix, values)
    assert refused > 40


@pytest.mark.parametrize("kind, part", [("gptq", "g_idx"), ("compressed-int4", "weight_g_idx")])
def test_activation_order_needs_its_index(kind, part):
    config, tensors = settings(kind) | {"desc_act": True}, random_layer(kind, (8, 64))[0]
    for group in config.get("config_groups", {}).values():
        group["weights"]["actorder"] = "group"
    tensors.pop(part, None)
    with pytest.raises(ValueError, match=f"layer.{part} is missing"):
        read(config, tensors)


def test_layers_may_have_groups_of_their_own():
    first, second = (settings("compressed-int4", *x) for x in ((32, True), (128, False)))
    first["config_groups"]["1"] = second["config_groups"]["0"]
    gptq = settings("gptq", 32, False) | {"dynamic": {".*": {"group_size": 128}}}
    preset = second | {"config_groups": {"W4A16": ["Linear"]}}
    for kind, config in (("compressed-int4", first), ("compressed-int4", preset), ("gptq", gptq)):
        for group, symmetric in ((32, True), (128, False)):
            tensors, values = random_layer(kind, (8, 256), group=group, symmetric=symmetric)
            assert_decodes(read(config, tensors), values)


def test_random_fp8_layers_decode():
    draw = random.Random(0)
    for _ in range(60):
        batch, rows, k = draw.choice(((), (3,))), draw.randint(4, 300), draw.randint(4, 300)
        down, across = draw.choice(((rows, k), (1, k), (128, 128), (64, 64), (1, 32)))
        weight = torch.randn(*batch, rows, k).to(torch.float8_e4m3fn)
        powers = torch.randint(100, 150, (*batch, -(-rows // down), -(-k // across)))
        scale = 2.0 ** (powers.double() - 127)
        spread = scale[..., torch.arange(rows) // down, :][..., torch.arange(k) // across]
        stored = draw.choice((scale.float(), powers.byte()))
        assert decode_fp8(weight, stored).double().equal(weight.double() * spread)
    with pytest.raises(ValueError, match=r"scale is for a shape \[8\]"):
        decode_fp8(weight.flatten()[:8], torch.ones(()))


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
        ("awq", "scales", lambda x: x.repeat(2, 1), ValueError, "has 4 groups"),
        ("compressed-int4", "weight_shape", lambda x: x // 2, ValueError, r"is \[8, 32\]"),
        ("compressed-mxfp4", "weight_scale", lambda x: x | 255, ValueError, "is NaN"),
        ("gpt-oss", "_blocks", lambda x: x.flatten(-2), ValueError, "has shape"),
    ],
)
def test_bad_tensors_are_refused_by_name(kind, part, change, error, message):
    tensors = random_layer(kind, (16, 64))[0]
    with pytest.raises(error, match=f"layer.{part}(, transposed,)? {message}"):
        read(settings(kind), tensors | {part: change(tensors[part])})
