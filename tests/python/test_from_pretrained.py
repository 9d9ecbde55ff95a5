"""from_pretrained on 4-bit checkpoints, against the same models with decoded weights in fp32."""

import copy
import json
import re
import weakref

import pytest
import torch

import packing
import reference as ref
import tilefish
from checkpoints import assert_same_state, check, dense_model, export, load, read, tiny, write
from checkpoints import safetensors as files
from models import eager_copy, small_model, transformers
from tilefish.nn import Experts, GatedMLP, QuantizedLinear

adapter = pytest.importorskip("tilefish.transformers")
TilefishConfig = adapter.TilefishConfig
pytestmark = pytest.mark.unpoisoned

E4M3 = torch.float8_e4m3fn
Q = "model.layers.0.self_attn.q_proj"


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize(
    "kind, options",
    [
        ("modelopt", {}),
        ("compressed-nvfp4", {}),
        ("compressed-mxfp4", {}),
        ("compressed-int4", {"symmetric": False}),
        ("gptq", {}),
        ("awq", {"symmetric": False}),
    ],
)
def test_every_dialect(device, tmp_path, kind, options):
    wide = export(small_model("mixtral", attention_bias=True), tmp_path, kind, **options)
    model = load(tmp_path, device_map=device)
    assert (count(model, QuantizedLinear), count(model, Experts)) == (8, 2)
    check(model, wide)


@pytest.mark.parametrize(
    "name, kind, stacks",
    [
        ("gpt_oss", "modelopt", "modelopt-stacked"),
        ("gpt_oss", "compressed-nvfp4", None),
        ("llama4_text", "modelopt", "modelopt-stacked"),
        ("llama4_text", "compressed-int4", None),
        ("deepseek_v3", "modelopt", None),
        ("gemma4_text", "modelopt", None),
        ("qwen3_5_moe_text", "compressed-nvfp4", None),
        ("nemotron_h", "modelopt", None),
        ("granitemoe", "compressed-nvfp4", None),
    ],
)
def test_every_kind_of_experts(tmp_path, name, kind, stacks):
    wide = export(tiny(name), tmp_path, kind, stacks=stacks)
    model = load(tmp_path)
    assert count(model, Experts) == sum(x.endswith(".experts") for x, _ in wide.named_modules()) > 0
    check(model, wide, 0.05)


def test_gpt_oss_as_published(device, tmp_path):
    wide = export(tiny("gpt_oss"), tmp_path, "gpt-oss", r"experts\.", stacks="gpt-oss")
    check(load(tmp_path, device_map=device), wide)


def test_experts_stacked_in_one_layers_tensors(tmp_path):
    model = small_model("mixtral")
    state = {name: x.float() for name, x in model.state_dict().items()}
    stored = dict(state)
    for name in [name for name in state if ".experts." in name]:
        parts, values = packing.random_layer("modelopt", stored.pop(name).shape, 0.1)
        stored |= {f"{name}.{part}": x for part, x in parts.items()}
        state[name] = values.float()
    write(tmp_path, stored, model.config)
    check(load(tmp_path), dense_model(type(model), model.config, state, tmp_path / "decoded"))


def test_a_vision_language_model(tmp_path):
    wide = export(tiny("llava"), tmp_path, "compressed-nvfp4", r"language.*_proj\.weight")
    model = load(tmp_path, transformers.AutoModel, dtype=torch.bfloat16)
    assert count(model, GatedMLP) == 4
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}
    ids = torch.randint(2, 90, (1, 9))
    got, want = load(tmp_path, transformers.AutoModel)(ids)[0], wide(ids)[0]
    ref.assert_within(got, want, 0.02 * want.std())


def decoded_sample(tensors, config):
    """As dense tensors, by the layouts' definitions and without the package."""
    dense, is_gpt_oss = {}, config.model_type == "gpt_oss"
    for name, x in tensors.items():
        prefix = re.sub("_packed$|_blocks$", "", name)
        if re.search("_scales?$|_scale_2$|_shape$", name):
            continue
        if x.is_floating_point():
            dense[name] = x
        elif x.dtype == torch.int32:
            codes = (x[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
            dense[prefix] = codes * tensors[f"{prefix}_scale"].double().repeat_interleave(128, 1)
        elif name.endswith("_proj"):
            scales, factor = (tensors[f"{name}_weight_scale{end}"] for end in ("", "_2"))
            dense[name] = ref.decode(x.mT, scales.view(torch.uint8).mT, factor).mT
        elif (
            scales := tensors.get(f"{prefix}_scale", tensors.get(f"{prefix}_scales"))
        ).dtype == E4M3:
            factor = tensors.get(f"{prefix}_scale_2") or 1 / tensors[f"{prefix}_global_scale"]
            dense[prefix] = ref.decode(x, scales.view(torch.uint8), factor)
        else:
            codes = ref.nibbles(x.reshape(*scales.shape[:-1], -1))
            values = packing.E2M1[codes] * (scales.double() - 127).exp2().repeat_interleave(32, -1)
            dense[prefix] = values.mT if is_gpt_oss else values
    for name in [x for x in dense if is_gpt_oss and ".experts.0.up_proj." in x]:
        owner, _, part = name.partition(".0.up_proj.")
        gate, up, down = (
            torch.stack([dense.pop(f"{owner}.{e}.{word}_proj.{part}") for e in range(4)])
            for word in ("gate", "up", "down")
        )
        for word, x in (("gate_up", torch.stack([gate, up], 2).flatten(1, 2)), ("down", down)):
            dense[f"{owner}.{word}_proj" + "_bias" * (part == "bias")] = x.mT if x.dim() > 2 else x
    return {name: x.float() for name, x in dense.items()}


SAMPLES = "ct_gpt_oss ct_llama_mxfp4 ct_llama_w4a16 ct_llava mo_deepseek_v3 mo_gpt_oss mo_llama4"


@pytest.mark.parametrize("name", [*SAMPLES.split(), "mo_qwen3_moe", "mx_gpt_oss"])
def test_samples(samples, tmp_path, name):
    folder = samples / "checkpoints" / name
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    kind = getattr(transformers, config.architectures[0])
    wide = dense_model(kind, config, decoded_sample(read(folder), config), tmp_path)
    model = load(folder, kind, dtype=torch.float16)
    check(model, wide)
    assert_same_state(adapter.load_model(folder, dtype=torch.float16, progress=False), model)


@pytest.mark.parametrize(
    "ending, shape, block",
    [
        ("scale", (), (256, 160)),
        ("scale", (256,), (1, 160)),
        ("scale", (256, 1), (1, 160)),
        ("scale_inv", (2, 2), (128, 128)),
        ("scale", (2, 1, 2, 1), (128, 128)),
        ("scale", (256, 5), (1, 32)),
    ],
)
def test_fp8_layers_among_4_bit_ones(tmp_path, ending, shape, block):
    export(small_model("llama", hidden_size=160, num_hidden_layers=1), tmp_path, "modelopt", "mlp")
    tensors, powers = read(tmp_path), torch.randint(-9, -3, shape)
    codes, scale = (20 * tensors[f"{Q}.weight"]).to(E4M3), 2.0**powers
    stored = (powers + 127).to(torch.uint8) if block == (1, 32) else scale
    write(tmp_path, tensors | {f"{Q}.weight": codes, f"{Q}.weight_{ending}": stored})
    rows, columns = torch.arange(256)[:, None] // block[0], torch.arange(160) // block[1]
    want = codes.float() * scale.reshape(256 // block[0], -1)[rows, columns]
    assert load(tmp_path).get_submodule(Q).weight.equal(want.half())


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_experts_in_fp8_or_16_bits_beside_4_bit_ones(tmp_path, name):
    wide = export(tiny(name), tmp_path, "modelopt")
    tensors = read(tmp_path)
    for key in [x for x in tensors if re.search(r"layers\.[01]\..*experts.*weight$", x)]:
        scales, factor = tensors.pop(f"{key}_scale"), tensors.pop(f"{key}_scale_2")
        tensors[key] = ref.decode(tensors[key], scales.view(torch.uint8), factor).half()
        if "layers.1" in key:  # a scale for each 16 holds NVFP4's values exactly
            tensors[f"{key}_scale"] = scales.float() * factor
            tensors[key] = (tensors[key] / tensors[f"{key}_scale"].repeat_interleave(16, 1)).to(
                E4M3
            )
    write(tmp_path, tensors)
    model = load(tmp_path, experts_implementation="eager")
    assert count(model, Experts) == 2
    check(model, wide)


def test_a_parent_that_reads_its_layers_weight(tmp_path):
    wide = export(tiny("t5"), tmp_path, "modelopt", r"\.w[io]\.weight")
    ids = torch.randint(2, 90, (1, 9))
    got = load(tmp_path, transformers.AutoModel)(ids, decoder_input_ids=ids)[0]
    want = wide(ids, decoder_input_ids=ids)[0]
    ref.assert_within(got, want, 0.03 * want.std())


def test_a_weight_that_is_read_from_further_up(tmp_path):
    if "ergo" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no ergo")
    dense = tiny("ergo")
    dense.save_pretrained(tmp_path)
    dense.set_experts_implementation("eager")
    model = load(tmp_path, quantization_config=TilefishConfig("nvfp4"))
    assert isinstance(model.model.layers[0].self_attn.o_proj, QuantizedLinear)
    check(model, with_values_of(model, eager_copy(dense)), 0.03)


def test_a_quantised_router_is_decoded(tmp_path):
    wide = export(small_model("mixtral"), tmp_path, "modelopt", r"(gate|q_proj)\.weight")
    with pytest.warns(UserWarning, match=r"decoded: model\.layers\.0\.mlp\.gate"):
        check(load(tmp_path, experts_implementation="eager"), wide)


@pytest.mark.parametrize("settings", [None, {"quant_method": "modelopt_fp4"}])
def test_other_ways_to_say_modelopt(tmp_path, settings):
    model = small_model("llama")
    wide = export(model, tmp_path, "modelopt")
    write(tmp_path, read(tmp_path), model.config, settings)
    check(load(tmp_path), wide)
    assert len(tilefish.load_nvfp4(tmp_path)) == 14


@pytest.mark.parametrize("stale", [0, 1])
def test_the_index_decides_between_copies(tmp_path, stale):
    wide = export(small_model("llama"), tmp_path, "modelopt")
    tensors, names = read(tmp_path), [f"model-{i}.safetensors" for i in (0, 1)]
    old = {name: tensors[name].flip(0) for name in (f"{Q}.weight", "model.embed_tokens.weight")}
    (tmp_path / "model.safetensors").unlink()
    files.save_file(
        old | {"lm_head.weight": tensors.pop("lm_head.weight")}, tmp_path / names[stale]
    )
    files.save_file(tensors, tmp_path / names[1 - stale])
    index = dict.fromkeys(tensors, names[1 - stale]) | {"lm_head.weight": names[stale]}
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    check(load(tmp_path), wide)
    assert tilefish.Checkpoint.read_index(str(tmp_path)) == index
    assert tilefish.Checkpoint.modelopt_settings(str(tmp_path)) is None
    assert tilefish.load_nvfp4(tmp_path)[Q].data.equal(tensors[f"{Q}.weight"])


EXPERT = "model.layers.0.block_sparse_moe.experts.1.w1"


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({f"{Q}.pre_quant_scale": torch.ones(64)}, NotImplementedError, "pre_quant_scale belongs"),
        ({f"{Q}.comfy_quant": torch.ones(4).byte()}, NotImplementedError, "comfy_quant belongs"),
        (
            {"model.x.gate_up_proj_packed": torch.ones(2, 4, 8).byte()},
            NotImplementedError,
            "packed",
        ),
        ({f"{Q}.weight_scale_2": None}, ValueError, "weight_scale_2 is missing"),
        ({f"{Q}.weight": None}, ValueError, "q_proj.weight is missing"),
        ({f"{Q}.weight_scale": None, f"{Q}.weight_scale_2": None}, ValueError, "scale is missing"),
        ({f"{Q}.weight_scale_2": torch.tensor(ref.NAN)}, ValueError, "weight_scale_2 is nan"),
        (
            {f"{EXPERT}.weight{end}": None for end in ("", "_scale", "_scale_2")},
            ValueError,
            "gate projection of expert 1 is missing",
        ),
        (
            {f"{EXPERT}.weight_scale{end}": None for end in ("", "_2")}
            | {f"{EXPERT}.weight": torch.ones(96, 64)},
            NotImplementedError,
            "mixes 16-bit and nvfp4",
        ),
    ],
)
def test_faults_are_refused_at_load(tmp_path, changes, error, message):
    export(small_model("mixtral", num_hidden_layers=1), tmp_path, "modelopt")
    write(tmp_path, {name: x for name, x in (read(tmp_path) | changes).items() if x is not None})
    with pytest.raises(error, match=message):
        load(tmp_path)


def test_schemes_that_are_not_served(tmp_path):
    export(small_model("mixtral", hidden_act="gelu"), tmp_path, "modelopt")
    with pytest.raises(NotImplementedError, match="cannot compute a MixtralExperts"):
        load(tmp_path)
    write(tmp_path, {}, settings={"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"})
    with pytest.raises(NotImplementedError, match="quant_algo is 'NVFP4_AWQ'"):
        load(tmp_path)
    write(tmp_path, {}, settings=packing.settings("gptq") | {"bits": 8})
    with pytest.raises(NotImplementedError, match="bits is 8"):
        load(tmp_path, quantization_config=TilefishConfig())


def test_only_our_attention_or_our_config_selects_our_loader(tmp_path):
    pytest.importorskip("compressed_tensors")
    wide = export(small_model("llama"), tmp_path, "compressed-int4")
    stated = packing.settings("compressed-int4") | {"quantization_status": "compressed"}
    write(tmp_path, read(tmp_path), settings=stated | {"ignore": ["lm_head"]})
    theirs = load(tmp_path, attn_implementation="sdpa")
    assert type(theirs.hf_quantizer).__module__.startswith("transformers.")
    assert not count(theirs, QuantizedLinear)
    ours = load(tmp_path, attn_implementation="sdpa", quantization_config=TilefishConfig())
    assert count(ours, QuantizedLinear) == 14
    check(ours, wide)
    assert not hasattr(load(tmp_path / "decoded", dtype=torch.float16), "hf_quantizer")


def test_what_transformers_can_load_and_we_cannot_stays_with_it(tmp_path):
    pytest.importorskip("compressed_tensors")
    small_model("llama").save_pretrained(tmp_path)
    settings = packing.settings("compressed-int4") | {"ignore": ["re:.*"]}
    settings["config_groups"]["0"]["weights"]["num_bits"] = 8
    write(tmp_path, read(tmp_path), settings=settings)
    with pytest.warns(UserWarning, match="own compressed-tensors layers .* num_bits is 8"):
        model = load(tmp_path)
    assert not isinstance(getattr(model, "hf_quantizer", None), adapter.Quantizer)


def test_awq_that_scales_an_activation(tmp_path):
    """AutoAWQ folds the scales into the layer before, and divides GELU's result by them."""
    export(tiny("starcoder2"), tmp_path, "awq", r"c_fc\.weight", symmetric=False)
    write(tmp_path, read(tmp_path) | {"model.layers.0.mlp.act.scales": torch.full((96,), 4.0)})
    with pytest.raises(NotImplementedError, match=r"mlp\.act\.scales belongs to a scheme"):
        load(tmp_path, quantization_config=TilefishConfig())
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="own awq layers are used, since AWQ scales"):
        assert not adapter._quantizer._serves(config, config.quantization_config)


def test_the_config_carries_the_precision(tmp_path):
    export(small_model("mixtral"), tmp_path, "modelopt")
    model = load(tmp_path, quantization_config=TilefishConfig(precision="fp8"))
    assert {getattr(x, "precision", "fp8") for x in model.modules()} == {"fp8"}
    assert_same_state(copy.deepcopy(model), model)
    with pytest.raises(ValueError, match="already quantised, as nvfp4"):
        load(tmp_path, quantization_config=TilefishConfig("int4"))
    with pytest.raises(ValueError, match=r"pass quantization_config=TilefishConfig\("):
        load(tmp_path / "decoded", quantization_config=TilefishConfig())


@pytest.mark.parametrize("kind", ["compressed-int4", "gptq"])
def test_4_bit_layers_that_the_config_or_the_files_lack(tmp_path, kind):
    wide = export(small_model("llama", num_hidden_layers=1), tmp_path, kind)
    with pytest.raises(ValueError, match="layer that the config does not describe"):
        load(tmp_path, config=wide.config, quantization_config=TilefishConfig("int4"))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="expected no state_dict"):
        load(None, type(wide), config=config, state_dict=read(tmp_path))


def test_4_bit_layers_cannot_be_offloaded(tmp_path):
    pytest.importorskip("accelerate")
    wide = export(small_model("llama"), tmp_path, "modelopt")
    with pytest.raises(NotImplementedError, match=r"offloads model\.layers\.0\..* to disk"):
        load(tmp_path, device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=tmp_path)
    places = {"model": "cpu", "lm_head": "disk"}
    with torch.no_grad():
        check(load(tmp_path, device_map=places, offload_folder=tmp_path / "offload"), wide)


def with_values_of(model, wide):
    """Puts the values of `model`'s 4-bit layers into `wide`, and checks that they are near."""

    def take(dense, held):
        values = ref.values_of(held.matrix.unpack()).cpu()
        assert (values - dense).norm() < 0.15 * dense.norm()
        dense.copy_(values)

    for name, module in model.named_modules():
        dense = dict(wide.named_modules()).get(name)
        if isinstance(module, QuantizedLinear):
            take(dense.weight.T if isinstance(dense, transformers.Conv1D) else dense.weight, module)
        elif isinstance(module, Experts) and wide.config.model_type == "gpt_oss":
            take(dense.gate_up_proj.mT[:, ::2], module.gate_proj)
            take(dense.gate_up_proj.mT[:, 1::2], module.up_proj)
            take(dense.down_proj.mT, module.down_proj)
        elif isinstance(module, Experts):
            for x, held in zip(
                (*dense.gate_up_proj.chunk(2, 1), dense.down_proj), module.children(), strict=True
            ):
                take(x, held)
    return wide


@pytest.mark.parametrize(
    "name, format, options",
    [
        ("mixtral", "nvfp4", {}),
        ("gpt_oss", "mxfp4", {}),
        ("gpt2", "int4", {"group_size": 32, "zero_points": True}),
    ],
)
def test_quantising_while_loading(device, tmp_path, name, format, options):
    dense = tiny(name)
    dense.save_pretrained(tmp_path)
    config = TilefishConfig(format, skip=["*.1"], **options)
    model = load(tmp_path, quantization_config=config, device_map=device)
    assert count(model, QuantizedLinear) == 12
    assert count(model, Experts) == (0 if name == "gpt2" else 3)
    assert {x.matrix.format for x in model.modules() if hasattr(x, "matrix")} == {format}
    dense.set_experts_implementation("eager")
    check(model, with_values_of(model, eager_copy(dense)), 0.03)


def test_subclasses_of_linear_that_stay_dense_are_named(tmp_path):
    tiny("falcon").save_pretrained(tmp_path)
    named = pytest.warns(UserWarning, match=r"subclasses of Linear.*h\.0\.mlp\.dense_h_to_4h")
    with named, pytest.raises(ValueError, match="has no layer to quantise"):
        load(tmp_path, attn_implementation="eager", quantization_config=TilefishConfig("nvfp4"))


def test_the_16_bit_model_is_never_in_memory(tmp_path, monkeypatch):
    small_model("llama", num_hidden_layers=4).save_pretrained(tmp_path)
    seen, alive, add = [], [], adapter._rounding.Rounding._add

    def watching(self, key, weight):
        seen.append(weakref.ref(weight))
        add(self, key, weight)
        held = sum(not x.is_meta for name, x in self._model.named_parameters() if "proj" in name)
        alive.append(held + len(self._waiting) + sum(x() is not None for x in seen))

    monkeypatch.setattr(adapter._rounding.Rounding, "_add", watching)
    attention = (
        load(tmp_path, quantization_config=TilefishConfig("nvfp4")).model.layers[0].self_attn
    )
    assert len(alive) == 28 and max(alive) <= 3
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    assert len({float(layer.matrix.global_scale) for layer in layers}) == 1


def test_bad_configs(tmp_path):
    with pytest.raises(ValueError, match="format is 'fp4'"):
        TilefishConfig("fp4")
    with pytest.raises(ValueError, match="precision is 'fast'"):
        TilefishConfig(precision="fast")
    with pytest.raises(TypeError, match="group_size"):
        TilefishConfig("nvfp4", group_size=32)
    with pytest.raises(ValueError, match="group_size is given; expected a format"):
        TilefishConfig(group_size=32)
    config = TilefishConfig("int4", skip=["nowhere"], scale_dtype=torch.bfloat16)
    assert vars(TilefishConfig.from_dict(json.loads(config.to_json_string()))) == vars(config)
    small_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="skip has 'nowhere'"):
        load(tmp_path, quantization_config=config)
