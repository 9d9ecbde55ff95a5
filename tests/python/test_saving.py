"""save_pretrained writes standard checkpoints, which load again bit for bit."""

import json

import pytest
import torch

import tilefish
from checkpoints import assert_same_state, check, export, load, read, tiny, write
from models import assert_logits, small_model, transformers
from tilefish.nn import QuantizedLinear, convert_mlps

adapter = pytest.importorskip("tilefish.transformers")
pytestmark = pytest.mark.unpoisoned


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    "name, format, method, key",
    [
        ("mixtral", "nvfp4", "modelopt", "block_sparse_moe.experts.3.w1.weight_scale_2"),
        ("qwen3_moe", "int4", "compressed-tensors", "mlp.experts.3.down_proj.weight_packed"),
        ("qwen3_moe", "mxfp4", "compressed-tensors", "mlp.experts.3.up_proj.weight_packed"),
        ("gpt_oss", "nvfp4", "modelopt", "mlp.experts.gate_up_proj_weight_scale"),
        ("gpt_oss", "int4", "compressed-tensors", "mlp.experts.3.gate_proj.bias"),
        ("llama4_text", "nvfp4", "modelopt", "feed_forward.experts.3.down_proj.weight_scale_2"),
        ("nemotron_h", "nvfp4", "modelopt", "mixer.experts.3.up_proj.weight_scale_2"),
    ],
)
def test_a_model_quantised_while_loading(tmp_path, name, format, method, key):
    tiny(name).save_pretrained(tmp_path / "dense")
    options = {"group_size": 32, "zero_points": True} if format == "int4" else {}
    config = adapter.TilefishConfig(format, **options)
    model = load(tmp_path / "dense", quantization_config=config)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert settings_in(tmp_path)["quant_method"] == method
    assert "lm_head" in settings_in(tmp_path)["ignore"]
    assert any(name.endswith(f".layers.1.{key}") for name in read(tmp_path))
    assert_same_state(load(tmp_path), model)
    assert vars(model.config.quantization_config) == vars(config)

    state = {key: x.flip(0) if x.dim() else x for key, x in model.state_dict().items()}
    model.save_pretrained(tmp_path / "given", state_dict=dict(state))
    assert settings_in(tmp_path / "given") == settings_in(tmp_path)
    model.load_state_dict(state)
    assert_same_state(load(tmp_path / "given"), model)


@pytest.mark.parametrize(
    "name, kind, options",
    [
        ("gpt_oss", "gpt-oss", {"pattern": r"experts\.", "stacks": "gpt-oss"}),
        ("gpt_oss", "compressed-nvfp4", {}),  # gate and up differ in their global scales
        ("nemotron_h", "modelopt", {}),
        ("granitemoe", "awq", {"symmetric": False}),
    ],
)
def test_a_loaded_checkpoint(tmp_path, name, kind, options):
    export(tiny(name), tmp_path, kind, **options)
    model = load(tmp_path)
    model.save_pretrained(tmp_path / "again")
    assert_same_state(load(tmp_path / "again"), model)
    if kind == "gpt-oss":
        got, want = read(tmp_path / "again"), read(tmp_path)
        assert got.keys() == want.keys() and all(got[key].equal(want[key]) for key in got)
        assert settings_in(tmp_path / "again")["quant_method"] == "mxfp4"


@pytest.mark.parametrize("name", ["hrm_text", "hy_v4"])
def test_layers_that_the_architectures_checkpoints_join_or_rename(tmp_path, name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    tiny(name).save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", quantization_config=adapter.TilefishConfig("nvfp4"))
    model.save_pretrained(tmp_path)
    assert_same_state(load(tmp_path), model)


@pytest.mark.parametrize("original", [True, False])
def test_a_converted_mixture_of_experts(device, tmp_path, original):
    model = small_model("mixtral").to(device)
    convert_mlps(model)
    model.save_pretrained(tmp_path, save_original_format=original)
    assert settings_in(tmp_path)["quant_algo"] == "W4A16_NVFP4"
    assert len(tilefish.load_nvfp4(tmp_path)) == 24
    assert_same_state(load(tmp_path), model)
    assert not hasattr(model.config, "quantization_config")
    model.bfloat16()  # which transformers refuses for a model that it takes for quantised


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoe"])
def test_folders_with_the_names_of_release_0_1(tmp_path, name):
    """transformers' own save_pretrained still writes them."""
    model = tiny(name)
    convert_mlps(model)
    transformers.PreTrainedModel.save_pretrained.__wrapped__(model, tmp_path)
    assert any(key.endswith(".weight.weight") for key in read(tmp_path))
    assert_same_state(load(tmp_path), model)
    assert_same_state(adapter.load_model(tmp_path, progress=False), model)


def test_compressed_tensors_reads_mixed_formats(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = small_model("llama").bfloat16()
    convert_mlps(model.model.layers[0], "int4", group_size=32, zero_points=True)
    convert_mlps(model.model.layers[1], "mxfp4")
    attention = model.model.layers[0].self_attn
    attention.o_proj = QuantizedLinear.from_dense(attention.o_proj, global_scale=2.0**-12)
    model.save_pretrained(tmp_path)
    assert settings_in(tmp_path)["format"] == "mixed-precision"
    assert_same_state(load(tmp_path), model)
    theirs, ids = load(tmp_path, attn_implementation="eager"), torch.randint(1, 96, (2, 9))
    assert type(theirs.hf_quantizer).__module__.startswith("transformers.")
    with torch.no_grad():
        assert_logits(model(ids).logits, theirs(ids).logits.float(), 0.15)


def test_what_has_no_standard_form_is_refused_before_anything_is_written(tmp_path):
    model = small_model("llama")
    convert_mlps(model, "mxfp4", global_scale=0.5)
    with pytest.raises(NotImplementedError, match=r"global scale 0\.5"):
        model.save_pretrained(tmp_path)
    state = model.state_dict() | {"model.layers.0.mlp.gate_proj.weight": torch.ones(96, 64)}
    with pytest.raises(
        ValueError, match=r"state_dict lacks model\.layers\.0\.mlp\.gate_proj\.weight"
    ):
        model.save_pretrained(tmp_path, state_dict=state)
    assert not list(tmp_path.iterdir())


def test_zero_points_for_whole_rows(tmp_path):
    model = small_model("llama")
    convert_mlps(model, "int4", group_size=None, zero_points=True)
    model.save_pretrained(tmp_path)
    assert_same_state(load(tmp_path), model)


def test_a_short_last_group_is_named(tmp_path):
    model = small_model("llama")
    convert_mlps(model, "int4", group_size=64)
    with pytest.warns(UserWarning, match=r"only Tilefish .* 2 layers, such as .*0\.mlp\.down_proj"):
        model.save_pretrained(tmp_path)
    assert_same_state(load(tmp_path), model)


def test_a_save_replaces_one_that_was_sharded_otherwise(tmp_path):
    (tmp_path / "other.bin").touch()
    for size in ("1GB", "100KB", "1GB", "1GB"):
        model = small_model("llama")
        convert_mlps(model)
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert_same_state(load(tmp_path), model)
        assert len(tilefish.load_nvfp4(tmp_path)) == 6
    assert (tmp_path / "other.bin").exists()


def test_load_model_takes_shards_of_any_name(tmp_path):
    wide = export(small_model("llama"), tmp_path, "modelopt")
    tensors = read(tmp_path)
    write(tmp_path, {"lm_head.weight": tensors.pop("lm_head.weight")})
    (tmp_path / "model.safetensors").rename(tmp_path / "head.safetensors")
    write(tmp_path, tensors)
    check(adapter.load_model(tmp_path, progress=False).half(), wide)
    (tmp_path / "head.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=rf"^{tmp_path}/head\.safetensors is not a whole"):
        adapter.load_model(tmp_path, progress=False)
