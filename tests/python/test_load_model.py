"""Loading and converting whole models, against the same models with decoded weights in fp32."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import architectures
import checkpoints
import reference as ref
import tilefish
from checkpoints import assert_same_state, check, dense_model, read, write
from models import SIZES, eager_copy, small_model, transformers
from tilefish.nn import BlockSparseLinear, NVFP4Experts, NVFP4GatedMLP, NVFP4Linear, convert_mlps

load_model = pytest.importorskip("tilefish.transformers").load_model
pytestmark = pytest.mark.unpoisoned


def export(model, folder, pattern=checkpoints.PROJECTIONS):
    """As older versions of ModelOpt write it, with the scheme in a file of its own."""
    wide = checkpoints.export(model, folder, "modelopt", pattern)
    model.config.save_pretrained(folder)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    return wide


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_modelopt_folder(device, family, tmp_path, monkeypatch, capsys):
    wide = export(small_model(family, attention_bias=True), tmp_path)
    monkeypatch.delattr(tilefish.Quantized, "dequantize")
    model = load_model(tmp_path, device=device)
    assert "Loading weights: 100%" in capsys.readouterr().err
    layer = model.model.layers[1]
    assert isinstance(layer.self_attn.o_proj, NVFP4Linear)
    assert isinstance(getattr(layer.mlp, "experts", layer.mlp), NVFP4GatedMLP | NVFP4Experts)
    tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert tied == model.config.tie_word_embeddings == (family == "gemma2")
    check(model, wide)


def test_experts_left_in_16_bits(tmp_path):
    wide = export(small_model("mixtral"), tmp_path, r"q_proj\.weight$")
    check(load_model(tmp_path, progress=False), wide)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_what_transformers_keeps_in_fp32_stays_so(tmp_path, dtype, monkeypatch):
    model = architectures.build("deepseek_v3")
    # Later versions make the bias fp32 from the start, so one more tensor is added to the rule.
    kept = [*type(model)._keep_in_fp32_modules_strict, "layers.*.kv_a_layernorm"]
    monkeypatch.setattr(type(model), "_keep_in_fp32_modules_strict", kept)
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias
    bias.copy_(torch.linspace(7, 7.007, len(bias)))
    export(model, tmp_path, r"q_b_proj\.weight$")
    got = load_model(tmp_path, dtype=dtype, progress=False).state_dict()
    assert got["model.layers.1.mlp.gate.e_score_correction_bias"].equal(bias)
    for name, x in (
        type(model).from_pretrained(tmp_path / "decoded", dtype=dtype).state_dict().items()
    ):
        assert "q_b_proj" in name or got[name].dtype == x.dtype, name


@pytest.mark.parametrize("name", ["bloom", "gpt_neo"])
def test_a_model_with_its_own_attention(tmp_path, name):
    model = architectures.build(name).half()
    wide = export(model, tmp_path, r"mlp\.\w+\.weight$")
    with pytest.warns(UserWarning, match="uses its own attention"):
        check(load_model(tmp_path, progress=False), wide)


@pytest.mark.parametrize("name, block", [("llama4_text", "feed_forward"), ("gpt_oss", "mlp")])
def test_experts_that_stay_dense_are_named(name, block):
    model = torch.nn.ModuleDict({"lm": architectures.build(name), "also": small_model("llama")})
    experts = [f"lm.model.layers.{i}.{block}.experts" for i in range(4)]
    with pytest.warns(UserWarning, match=f"stay dense.*Experts.*: {', '.join(experts[1:])}$"):
        convert_mlps(model, skip=experts[:1])


def test_dense_weights_are_never_allocated(tmp_path, monkeypatch):
    export(small_model("llama"), tmp_path)
    devices, reset = set(), torch.nn.Linear.reset_parameters
    monkeypatch.setattr(
        torch.nn.Linear, "reset_parameters", lambda m: devices.add(m.weight.device) or reset(m)
    )
    load_model(tmp_path, progress=False)
    assert devices == {torch.device("meta")}
    assert not torch.nn.Linear(1, 1).weight.is_meta


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=2, n_head=2, initializer_range=0.1
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral"])
def test_convert_save_and_load(family, tmp_path):
    model = gpt2() if family == "gpt2" else small_model(family)
    wide = eager_copy(model.requires_grad_(False))
    for name, weight in wide.named_parameters():
        if ".mlp." in name and weight.dim() > 1 and not name.endswith("gate.weight"):
            rows = weight.mT if family == "gpt2" else weight
            for part in rows.chunk(2 if name.endswith("gate_up_proj") else 1, dim=-2):
                x = tilefish.quantize_nvfp4(part)
                part.copy_(ref.decode(x.data, x.scales, x.global_scale))
    assert len(convert_mlps(model)) == 2
    check(model, wide)
    model.save_pretrained(tmp_path, max_shard_size="100KB", save_original_format=False)
    check(load_model(tmp_path, progress=False), wide)


def with_sparse_layer(model, name):
    """Prunes a layer of `model`, and returns the same in fp32 with a dense layer."""
    dense = model.requires_grad_(False).get_submodule(name)
    rows = dense.weight.T if isinstance(dense, transformers.Conv1D) else dense.weight
    rows.copy_(tilefish.prune_blocks(rows, (48, 16), 0.5))
    if dense.bias is not None:
        dense.bias.normal_()
    wide = eager_copy(model)
    model.set_submodule(name, BlockSparseLinear.from_dense(dense, (48, 16)))
    return wide


def test_a_block_sparse_layer_loads_again(device, tmp_path):
    model, name = gpt2(), "transformer.h.1.mlp.c_proj"
    wide = with_sparse_layer(model, name)
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path, device=device, progress=False)
    assert loaded.get_submodule(name).matrix.blocks == 16
    check(loaded, wide)
    with pytest.raises(ValueError, match="holds no NVFP4 layer"):
        tilefish.load_nvfp4(tmp_path)


def test_block_sparse_beside_nvfp4_and_its_faults(tmp_path):
    model, name = small_model("llama"), "model.layers.0.self_attn.q_proj"
    with_sparse_layer(model, name)
    convert_mlps(model)
    model.save_pretrained(tmp_path)
    assert_same_state(load_model(tmp_path, progress=False), model)
    for part, change, message in [
        ("col_indices", lambda x: x + 4, "col_indices"),
        ("row_offsets", lambda x: x[1:], "row_offsets"),
        ("row_offsets", lambda x: x + 0.5, "row_offsets"),
        ("row_offsets", None, "row_offsets is missing"),
        ("values", lambda x: x.flatten(1), "block is"),
    ]:
        tensors = model.state_dict()
        x = tensors.pop(key := f"{name}.weight_{part}")
        write(tmp_path, tensors | ({key: change(x)} if change else {}))
        with pytest.raises(ValueError, match=f"(?s){name}.*{message}"):
            load_model(tmp_path, progress=False)


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("model.norm.weight", None, "is missing"),
        ("model.norm.weight", lambda x: x[1:], r"holds \[63\] values"),
        ("model.norm.weight", lambda x: x * ref.NAN, "is NaN"),
        ("lm_head.weight", lambda x: x.to(torch.float8_e4m3fn), "is FP8"),
    ],
)
def test_bad_tensors_are_refused_by_name(tmp_path, name, change, message):
    export(small_model("llama"), tmp_path)
    tensors = read(tmp_path)
    tensor = tensors.pop(name)
    write(tmp_path, tensors | ({name: change(tensor)} if change else {}))
    with pytest.raises(ValueError, match=f"{name} {message}"):
        load_model(tmp_path, progress=False)


def test_a_configuration_that_does_not_fit(tmp_path):
    export(small_model("llama"), tmp_path)
    path = tmp_path / "config.json"
    settings = json.loads(path.read_text())
    path.write_text(json.dumps(settings | {"intermediate_size": 32}))
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj holds \[64, 96\] values"):
        load_model(tmp_path, progress=False)
    path.write_text(json.dumps(settings | {"num_hidden_layers": 1}))
    with pytest.warns(UserWarning, match=r"no place for .* model\.layers\.1"):
        load_model(tmp_path, progress=False)


def test_modelopt_sample(samples, tmp_path):
    shutil.copy(samples / "nvfp4/modelopt_w4a16_nvfp4_v1.safetensors", tmp_path)
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "head_dim"), 16)
    sizes |= {key: 1 for key in SIZES if key.startswith("num_")}
    model, stored = small_model("llama", **sizes), read(tmp_path)
    decoded = {name: x.float() for name, x in stored.items() if name.endswith("weight")}
    for name in decoded:
        if f"{name}_scale" in stored:
            scales = stored[f"{name}_scale"].view(torch.uint8)
            decoded[name] = ref.decode(stored[name], scales, stored[f"{name}_scale_2"]).float()
    model.config.save_pretrained(tmp_path)
    wide = dense_model(type(model), model.config, decoded, tmp_path / "decoded")
    check(load_model(tmp_path, progress=False), wide)


def test_folder_written_by_compressed_tensors(tmp_path):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = small_model("llama").float()
    wide = eager_copy(model)
    settings = quantization.QuantizationConfig(
        config_groups={"NVFP4A16": ["Linear"]}, ignore=["lm_head"]
    )
    quantization.apply_quantization_config(model, settings)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            scheme, weight = layer.quantization_scheme.weights, layer.weight
            overall = generate_gparam(weight.min(), weight.max())
            blocks = weight.unflatten(1, (-1, 16))
            scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme, overall)
            layer.weight_global_scale.data.copy_(overall)
            layer.weight_scale.data.copy_(scale)
            values = quantization.fake_quantize(weight, scale, zero, scheme, global_scale=overall)
            wide.get_submodule(name).weight.copy_(values)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    compressor.update_config(tmp_path)

    assert "nvfp4-pack-quantized" in (tmp_path / "config.json").read_text()
    matrices = tilefish.load_nvfp4(tmp_path)
    assert len(matrices) == 14
    for name, matrix in matrices.items():
        want = wide.get_submodule(name).weight
        torch.testing.assert_close(matrix.dequantize(), want, rtol=1e-6, atol=0)
    check(load_model(tmp_path, dtype=torch.float16, progress=False), wide)


def test_documented_examples(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    code = "\n".join(ref.examples("pytorch.md"))
    choice = '"cuda" if torch.cuda.is_available() else "cpu"'
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert choice in code and name in code
    small_model("llama").bfloat16().save_pretrained(tmp_path)  # in the place of a download
    code = code.replace(name, str(tmp_path))
    exec(code.replace(choice, repr(device)), {})


def test_loading_leaves_other_threads_modules_alone(tmp_path):
    export(small_model("llama"), tmp_path)
    built = []

    class Meanwhile:
        @staticmethod
        def from_config(config, **options):
            with ThreadPoolExecutor(1) as pool:
                built.append(pool.submit(torch.nn.Linear, 4, 4).result())
            return transformers.AutoModelForCausalLM.from_config(config, **options)

    load_model(tmp_path, auto_class=Meanwhile, progress=False)
    assert not built[0].weight.is_meta
