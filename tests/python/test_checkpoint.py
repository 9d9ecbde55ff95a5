"""load_nvfp4 on files written here, and on a real ModelOpt export."""

import hashlib
import json

import pytest
import torch

import packing
import reference as ref
import tilefish

safetensors = pytest.importorskip("safetensors")
save_file = pytest.importorskip("safetensors.torch").save_file

E4M3 = torch.float8_e4m3fn
NAMES = {
    "modelopt": ("weight", "weight_scale", "weight_scale_2"),
    "compressed-tensors": ("weight_packed", "weight_scale", "weight_global_scale"),
}


@pytest.fixture(params=NAMES)
def dialect(request):
    return request.param


def checkpoint(dialect):
    """Tensors of NVFP4 layers among 16-bit and FP8 ones, and the NVFP4 layers' values."""
    tensors = {
        "head.weight": torch.randn(4, 32).bfloat16(),
        "fp8.weight": torch.randn(4, 32).to(E4M3),
        "fp8.weight_scale": torch.tensor(0.5),
        "mlp.gate.input_scale": torch.tensor(3.0),
    }
    values = {}
    for layer, shape, factor in (
        ("experts.down", (2, 8, 32), [0.5, 4.0]),
        ("mlp.gate", (24, 48), 0.125),
        ("mlp.up", (24, 48), 2.0),
    ):
        x, values[layer] = ref.random_nvfp4("cpu", *shape, global_scale=factor)
        stored = torch.tensor(factor) ** (1 if dialect == "modelopt" else -1)
        parts = zip(NAMES[dialect], (x.data, x.scales.view(E4M3), stored), strict=True)
        tensors |= {f"{layer}.{name}": part for name, part in parts}
    return tensors, values


def write_sharded(tensors, folder):
    """Each layer's tensors are spread over both shards."""
    index = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(index.values()):
        save_file({name: x for name, x in tensors.items() if index[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def test_file_and_sharded_folder(dialect, device, tmp_path):
    tensors, values = checkpoint(dialect)
    write_sharded(tensors, tmp_path)
    save_file(tensors, tmp_path / "unlisted.safetensors")
    for path in (tmp_path, tmp_path / "unlisted.safetensors"):
        matrices = tilefish.load_nvfp4(path, device=device)
        assert list(matrices) == list(values)
        for layer, matrix in matrices.items():
            assert matrix.device.type == device
            assert matrix.dequantize().cpu().double().equal(values[layer])


def with_nan(scales):
    scales.view(torch.uint8)[3, 1] = 0xFF
    return scales


@pytest.mark.parametrize(
    "part, change, message",
    [
        (0, None, "is missing"),
        (1, None, "is missing"),
        (2, None, "is missing"),
        (0, lambda x: x[:, :20].clone(), r"has shape \[24, 20\]"),
        (1, lambda x: x[1:].clone(), r"has shape \[23, 3\]"),
        (1, lambda x: x.view(torch.uint8), "has type torch.uint8"),
        (1, with_nan, r"is NaN at \[3, 1\]"),
        (2, lambda x: x.repeat(2), r"has shape \[2\]"),
        (2, lambda x: x * ref.NAN, "is nan"),
        (2, lambda x: x * 0, "is 0"),
    ],
)
def test_bad_tensors_are_refused_by_name(dialect, tmp_path, part, change, message):
    tensors, name = checkpoint(dialect)[0], f"mlp.up.{NAMES[dialect][part]}"
    tensor = tensors.pop(name)
    write_sharded(tensors | ({name: change(tensor)} if change else {}), tmp_path)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        tilefish.load_nvfp4(tmp_path)


@pytest.mark.parametrize(
    "file, settings, message",
    [
        ("hf_quant_config.json", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("config.json", {"quant_method": "gptq"}, "quant_method is 'gptq'"),
        ("config.json", {"quant_method": "modelopt", "quant_algo": "FP8"}, "quant_algo is 'FP8'"),
        ("config.json", {"quant_method": "compressed-tensors", "format": "mx"}, "format is 'mx'"),
    ],
)
def test_other_schemes_are_refused(tmp_path, file, settings, message):
    write_sharded(checkpoint("modelopt")[0], tmp_path)
    key = "quantization_config" if file == "config.json" else "quantization"
    (tmp_path / file).write_text(json.dumps({key: settings}))
    with pytest.raises(NotImplementedError, match=message):
        tilefish.load_nvfp4(tmp_path)


@pytest.mark.parametrize("name", ["mlp.up.pre_quant_scale", "int4.weight_packed"])
def test_tensors_of_other_schemes_are_refused(tmp_path, name):
    write_sharded(checkpoint("modelopt")[0] | {name: torch.ones(48, dtype=torch.int32)}, tmp_path)
    with pytest.raises(NotImplementedError, match=name):
        tilefish.load_nvfp4(tmp_path)


CODES, SCALES = torch.ones(2, 8, 16, dtype=torch.uint8), torch.ones(2, 8, 2).to(E4M3)


@pytest.mark.parametrize(
    "tensors",
    [
        {"mlp.up.comfy_quant": torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)},
        {"e.gate_up_proj_packed": CODES, "e.gate_up_proj_scale": SCALES},
        {"e.gate_up_proj_packed": CODES},
        {"e.gate_up_proj_global_scale": torch.ones(2)},
        {"e.down_proj": CODES, "e.down_proj_weight_scale": SCALES},
        {"e.down_proj_blocks": CODES, "e.down_proj_scales": CODES[..., 0].clone()},
        {"e.weight": CODES.char(), "e.scale": SCALES},
        {"e.weight": CODES.int(), "e.scales": SCALES.half()},
        {"mlp.up.second": CODES},
    ],
    ids="+".join,
)
def test_no_quantised_tensor_is_left_out(dialect, tmp_path, tensors):
    write_sharded(checkpoint(dialect)[0] | tensors, tmp_path)
    with pytest.raises(NotImplementedError, match=f"{next(iter(tensors))} belongs to"):
        tilefish.load_nvfp4(tmp_path)


def test_integers_that_are_no_weights_are_left_out(tmp_path):
    tensors, values = checkpoint("modelopt")
    tensors |= {"attn.bias": CODES, "embeddings.position_ids": torch.arange(8)[None].int()}
    write_sharded(tensors, tmp_path)
    assert list(tilefish.load_nvfp4(tmp_path)) == list(values)


@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv"])
def test_a_scaled_weight_is_never_read_without_its_scale(tmp_path, scale):
    other = {"e.weight": torch.ones(4, 4).to(torch.float8_e5m2), f"e.{scale}": torch.ones(1)}
    write_sharded(checkpoint("modelopt")[0] | other, tmp_path)
    with tilefish.Checkpoint(tmp_path) as held, pytest.raises(NotImplementedError, match="e5m2"):
        held.dense("e.weight")


def test_comfyui_metadata_is_refused(tmp_path):
    metadata = {"_quantization_metadata": '{"layers": {"mlp.up": {"format": "nvfp4"}}}'}
    save_file(checkpoint("modelopt")[0], tmp_path / "model.safetensors", metadata)
    with pytest.raises(NotImplementedError, match="ComfyUI's _quantization_metadata"):
        tilefish.load_nvfp4(tmp_path)


def test_each_shard_is_opened_once_and_closed(tmp_path, monkeypatch):
    write_sharded(checkpoint("modelopt")[0], tmp_path)
    opened, real = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *x: opened.append(real(*x)) or opened[-1])
    assert len(tilefish.load_nvfp4(tmp_path)) == 3
    assert len(opened) == 2
    for shard in opened:
        with pytest.raises(safetensors.SafetensorError, match="closed"):
            shard.keys()


BAD_GROUPS = packing.settings("compressed-nvfp4") | {"config_groups": 4}


@pytest.mark.parametrize(
    "file, settings, message",
    [
        ("hf_quant_config.json", {"quantization": "NVFP4"}, "quantization is 'NVFP4'"),
        ("config.json", {"quantization_config": ["NVFP4"]}, "quantization_config is"),
        ("config.json", {"quantization_config": BAD_GROUPS}, "config_groups is 4"),
        ("model.safetensors.index.json", {"weight_map": ["a"]}, "weight_map is"),
        ("model.safetensors.index.json", {"weight_map": {"a": None}}, "a is in None"),
    ],
)
def test_misshapen_settings_are_refused_by_name(tmp_path, file, settings, message):
    write_sharded(checkpoint("modelopt")[0], tmp_path)
    (tmp_path / file).write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=f"{file}: {message}"):
        tilefish.load_nvfp4(tmp_path)


@pytest.mark.parametrize(
    "file, settings, message",
    [
        ("hf_quant_config.json", {"quantization": 4}, "quantization is 4"),
        ("config.json", {"quantization_config": BAD_GROUPS}, "config_groups is 4"),
        ("model.safetensors.index.json", {"weight_map": {"a": []}}, r"a is in \[\]"),
    ],
)
@pytest.mark.unpoisoned
def test_a_model_with_misshapen_settings_is_refused_by_name(tmp_path, file, settings, message):
    from checkpoints import export, load  # which skip without transformers
    from models import small_model
    from tilefish.transformers import load_model

    with torch.no_grad():
        export(small_model("llama", num_hidden_layers=1), tmp_path, "modelopt")
    is_config = file == "config.json"
    stated = json.loads((tmp_path / file).read_text()) if is_config else {}
    (tmp_path / file).write_text(json.dumps(stated | settings))
    (tmp_path / "model.safetensors").rename(tmp_path / "part.safetensors")
    with pytest.raises(ValueError, match=message):
        (load if is_config else load_model)(tmp_path)


def test_bad_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        tilefish.load_nvfp4(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors"):
        tilefish.load_nvfp4(tmp_path)
    save_file({"head.weight": torch.ones(4, 16)}, tmp_path / "dense.safetensors")
    with pytest.raises(ValueError, match="holds no NVFP4 layer"):
        tilefish.load_nvfp4(tmp_path)
    write_sharded(checkpoint("modelopt")[0], tmp_path)
    shard = tmp_path / "part-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"part-1\.safetensors is not a whole"):
        tilefish.load_nvfp4(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=r"part-1\.safetensors is missing"):
        tilefish.load_nvfp4(tmp_path)


def test_modelopt_sample(samples, device):
    path = samples / "nvfp4/modelopt_w4a16_nvfp4_v1.safetensors"
    matrices = tilefish.load_nvfp4(path, device=device)
    assert len(matrices) == 7
    values = matrices["model.layers.0.self_attn.q_proj"].dequantize().cpu().numpy()
    digest = "255c4393f1ff9a228bef639a018353e2d531459bc1a37694922f0c26318d39d5"
    assert hashlib.sha256(values.tobytes()).hexdigest() == digest
