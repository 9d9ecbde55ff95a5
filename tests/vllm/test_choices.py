"""The variables, the version check, and the layers that keep vLLM's kernels."""

import re
import sys
from unittest import mock

import pytest
import small_models
import vllm
from engines import FP16, configured, forked, generate, largest_gap, logged, prompts, start
from vllm.plugins import load_general_plugins

import tilefish


def plugin_modules():
    for name in [name for name in sys.modules if name.startswith("tilefish.vllm")]:
        del sys.modules[name]
    load_general_plugins()
    return {name for name in sys.modules if name.startswith("tilefish.vllm")}


def test_unset_it_loads_no_hook():
    assert forked(plugin_modules) == {"tilefish.vllm", "tilefish.vllm._settings"}


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"TILEFISH_VLLM": "1"}, "TILEFISH_VLLM is '1'; expected all, attention or weights"),
        ({"TILEFISH_VLLM": "all", "TILEFISH_VLLM_PRECISION": "fp4"}, "PRECISION is 'fp4'"),
    ],
)
def test_a_bad_variable_stops_the_engine(variables, message):
    with pytest.raises(ValueError, match=message):
        forked(load_general_plugins, **variables)


@pytest.mark.parametrize("version", ["0.34.2", "0.36.0rc1", "0.350.0", "dev"])
def test_an_untested_vllm_is_refused_only_if_asked(monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    forked(load_general_plugins)
    with pytest.raises(RuntimeError, match=rf"vLLM is {version}, but .* only with vLLM 0\.35"):
        forked(load_general_plugins, TILEFISH_VLLM="attention")


def compile_key():
    load_general_plugins()
    return vllm.envs.compile_factors().get("TILEFISH_VLLM")


def test_each_setting_has_its_own_compiled_graphs():
    settings = [("", ""), ("all", ""), ("all", "fp8"), ("weights", ""), ("attention", "")]
    keys = {forked(compile_key, TILEFISH_VLLM=a, TILEFISH_VLLM_PRECISION=b) for a, b in settings}
    assert len(keys) == len(settings)


def precisions(folder):
    served, twin = small_models.write(folder, "qwen3_moe", "modelopt")
    llm = start(served)
    with (
        mock.patch.object(tilefish, "gemm", wraps=tilefish.gemm) as gemm,
        mock.patch.object(tilefish.nn._quantized, "moe", wraps=tilefish.moe) as moe,
    ):
        gap = largest_gap(twin, generate(llm, prompts((20,)), new_tokens=2))
    return gap, [{call.kwargs["precision"] for call in f.call_args_list} for f in (gemm, moe)]


def test_weights_alone_in_fp8_precision(tmp_path, capfd):
    variables = {"TILEFISH_VLLM": "weights", "TILEFISH_VLLM_PRECISION": "fp8"}
    gap, asked = forked(precisions, tmp_path, **variables)
    print(output := capfd.readouterr().out)
    assert gap < 0.5
    assert asked == [{"fp8"}, {"fp8"}]
    assert logged(output)[0].startswith("fp8 precision, took 1 expert layer")
    assert "left to vLLM 2 attention layers (TILEFISH_VLLM=weights)" in output


def alibi(folder):
    served, twin = small_models.write(folder, "bloom")
    return largest_gap(twin, generate(start(served), prompts((20,)), new_tokens=2))


def test_alibi_runs_on_the_stock_kernel(tmp_path, capfd):
    assert forked(alibi, tmp_path, TILEFISH_VLLM="all") < FP16
    assert "left to vLLM 2 attention layers (alibi_slopes)" in capfd.readouterr().out


def describe(folder, kind, storage, options):
    """Builds a model. vLLM has no 4-bit kernel for this platform, so stand-ins mark its choices."""
    from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
    from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
    from vllm.model_executor.model_loader import get_model

    def stock(config, layer, prefix):
        if isinstance(layer, RoutedExperts):
            idle = dict.fromkeys(FusedMoEMethodBase.__abstractmethods__, mock.Mock())
            return type("Stock", (FusedMoEMethodBase,), idle)(layer.moe_config)
        is_linear = isinstance(layer, LinearBase)
        return type("Stock", (UnquantizedLinearMethod,), {})() if is_linear else None

    AutoAWQConfig.get_quant_method = stock
    served, _ = small_models.write(folder, "qwen3_moe", kind, **storage)
    with configured(served, load_format="dummy", **options) as config:
        get_model(vllm_config=config)


@pytest.mark.parametrize(
    "parts, group, options, left",
    [
        ("attention", 32, {}, "1 expert layer (TILEFISH_VLLM=attention)"),
        ("all", 16, {}, "1 expert layer (group_size is 16; expected 32 or 64 or 128 or -1)"),
        ("all", 128, {}, "1 expert layer (K = 64 is no multiple of 128)"),
        ("all", 32, {"enable_lora": True}, "1 expert layer (LoRA)"),
        ("all", 32, {"kv_cache_dtype": "fp8_e5m2"}, "2 attention layers (a cache in fp8_e5m2 with"),
    ],
    ids=["attention", "group", "short", "lora", "e5m2"],
)
def test_the_log_says_why_a_layer_is_left(tmp_path, capfd, parts, group, options, left):
    forked(describe, tmp_path, "awq", {"group": group}, options, TILEFISH_VLLM=parts)
    print(output := capfd.readouterr().out)
    (line,) = logged(output)
    assert left in line.partition("; left to vLLM")[2]


def test_named_back_ends_are_left_their_layers(tmp_path, capfd):
    options = {"attention_backend": "TRITON_ATTN", "moe_backend": "triton"}
    options |= {"linear_backend": "marlin"}
    forked(describe, tmp_path, "awq", {"group": 32}, options, TILEFISH_VLLM="all")
    (line,) = logged(capfd.readouterr().out)
    assert "took nothing" in line
    for layers, name in zip(("attention", "expert", "linear"), options.values(), strict=True):
        assert re.search(rf"{layers} layers? \(the back end is set to {name}\)", line)


def reload(folder):
    served, _ = small_models.write(folder, "llama", "modelopt")
    start(served).collective_rpc("reload_weights")


def test_reloading_weights_is_refused(tmp_path):
    """A captured graph would go on reading the old ones."""
    with pytest.raises(NotImplementedError, match="cannot reload weights"):
        forked(reload, tmp_path, TILEFISH_VLLM="all")
