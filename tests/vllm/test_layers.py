"""Single layers of kinds whose whole models need vLLM's CUDA kernels."""

from itertools import product
from unittest import mock

import pytest
import small_models
import torch
from engines import configured, forked
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform

import packing


def experts(folder, activation):
    served, _ = small_models.write(folder, "qwen3_moe", "modelopt")
    gated = activation == "gelu_tanh"
    names = ("gate_proj", "down_proj", "up_proj") if gated else ("up_proj", "down_proj", None)
    # vLLM checks that experts with no gate are on a GPU.
    fused_moe.config.current_platform = mock.Mock(wraps=current_platform, is_cuda_alike=lambda: 1)
    with configured(served) as config:
        layer = fused_moe.FusedMoEFactory(
            num_experts=3, top_k=2, hidden_size=64, intermediate_size=32, activation=activation,
            params_dtype=torch.float16, quant_config=config.quant_config, prefix="mlp.experts",
            ckpt_names=names,
        ).routed_experts  # fmt: skip
    values = {}
    for expert in range(3):
        for name in filter(None, names):
            shape = (64, 32) if name == "down_proj" else (32, 64)
            parts, values[expert, name] = packing.random_layer("modelopt", shape, shape[1] ** -0.5)
            list(layer.load_weights((f"{expert}.{name}.{part}", x) for part, x in parts.items()))
    layer.quant_method.process_weights_after_loading(layer)

    x, (weights, ids) = torch.randn(5, 64).half(), torch.rand(5, 3).topk(2)
    expected = torch.zeros(5, 64, dtype=torch.float64)
    for token, slot in product(range(5), range(2)):
        first, down, up = (values.get((int(ids[token, slot]), name)) for name in names)
        inner = first @ x[token].double()
        if gated:
            inner = torch.nn.functional.gelu(inner, approximate="tanh") * (up @ x[token].double())
        else:
            inner = inner.relu() ** 2
        expected[token] += weights[token, slot] * (down @ inner)
    found = layer.forward_modular(x, weights, ids.int())
    torch.testing.assert_close(found.double(), expected, rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("activation", ["gelu_tanh", "relu2_no_mul"])
def test_other_activations(tmp_path, activation):
    forked(experts, tmp_path, activation, TILEFISH_VLLM="all")


def methods(folder, name, settings):
    with configured(small_models.write(folder, "llama")[0]):
        config = get_quantization_config(name).from_config(settings)
        config._check_scheme_supported = lambda *_, **__: True  # it asks for the GPU's generation
        layers = [LinearBase(64, 64, quant_config=config, prefix=x) for x in ("four", "eight")]
        return [type(layer.quant_method).__name__ for layer in layers]


MODELOPT = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"four": {"quant_algo": "W4A16_NVFP4"}, "eight": {"quant_algo": "FP8"}},
}
COMPRESSED = {
    "format": "mixed-precision",
    "config_groups": {
        "0": packing.settings("compressed-int4")["config_groups"]["0"]
        | {"targets": ["four"], "format": "pack-quantized"},
        "1": {
            "targets": ["eight"], "format": "float-quantized",
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
        },
    },
}  # fmt: skip


@pytest.mark.parametrize(
    "name, settings, stock",
    [
        ("modelopt_mixed", MODELOPT, "ModelOptLinearMethod"),
        ("compressed-tensors", COMPRESSED, "CompressedTensorsLinearMethod"),
    ],
)
def test_fp8_layers_stay_with_vllm(tmp_path, name, settings, stock):
    found = forked(methods, tmp_path, name, settings, TILEFISH_VLLM="all")
    assert found == ["TilefishLinearMethod", stock]
