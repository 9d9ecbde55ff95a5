"""Log-probabilities of the whole vocabulary from a real engine, against transformers in fp32."""

import checkpoints
import pytest
from engines import forked, generate, largest_gap, prompts, start

FP16, BF16 = 0.03, 0.2  # the largest gap allowed


def held_bytes(model):
    """Those of 4-bit layers' tensors, for each weight that they hold."""
    layers = [module for module in model.modules() if hasattr(module, "tilefish")]
    tensors = [x for layer in layers for x in (*layer.parameters(), *layer.buffers())]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    weights = [m for layer in layers for m in layer.modules() if hasattr(m, "matrix")]
    return sum(storages.values()), sum(m.matrix.nbytes for m in weights)


def run(folder, architecture, kind=None, storage=None, options=None):
    served, twin = checkpoints.write(folder, architecture, kind, **storage or {})
    llm, lines = start(served, **options or {})
    gap = largest_gap(twin, generate(llm, prompts()))
    (held, packed), *_ = llm.apply_model(held_bytes)
    assert held <= 1.15 * packed, "a second copy of the weights stays"
    (line,) = lines
    print(line)
    return gap, line


def test_window_and_softcap(tmp_path):
    options = {"dtype": "bfloat16", "attention_backend": "CUSTOM"}
    gap, line = forked(run, tmp_path, "gemma2", "modelopt", None, options, TILEFISH_VLLM="all")
    assert gap < BF16
    assert line.endswith(
        "exact precision, took 2 attention layers, 2 gated linear layers (ModelOpt NVFP4), "
        "6 linear layers (ModelOpt NVFP4); left to vLLM nothing."
    )


@pytest.mark.parametrize(
    "kind, storage, name",
    [
        ("modelopt", {}, "ModelOpt NVFP4"),
        ("modelopt-mixed", {}, "ModelOpt NVFP4"),
        ("compressed-nvfp4", {}, "compressed-tensors NVFP4"),
        ("compressed-mxfp4", {}, "compressed-tensors MXFP4"),
        ("compressed-int4", {"group": 64}, "compressed-tensors INT4"),
        ("compressed-int4", {"group": None, "symmetric": False}, "compressed-tensors INT4"),
        ("gptq", {}, "GPTQ"),
        ("awq", {"symmetric": False}, "AWQ"),
    ],
)
def test_linears_and_experts_of_each_dialect(tmp_path, kind, storage, name):
    gap, line = forked(run, tmp_path, "qwen3_moe", kind, storage, TILEFISH_VLLM="all")
    linears, left = (3, 3) if kind == "modelopt-mixed" else (5, 1)
    assert gap < FP16
    assert (
        f"took 2 attention layers, 1 expert layer ({name}), 1 gated linear layer ({name}), "
        f"{linears} linear layers ({name}); left to vLLM {left} linear layer"
    ) in line


def test_sinks_and_clamped_experts(tmp_path):
    options = {"dtype": "bfloat16"}
    gap, line = forked(run, tmp_path, "gpt_oss", "gpt-oss", None, options, TILEFISH_VLLM="all")
    assert gap < BF16
    assert "took 2 attention layers, 2 expert layers (gpt-oss MXFP4);" in line


def test_mla_keeps_its_kernel_beside_our_weights(tmp_path):
    gap, line = forked(run, tmp_path, "deepseek_v3", "modelopt", TILEFISH_VLLM="all")
    assert gap < FP16
    assert "took 1 expert layer (ModelOpt NVFP4), 2 gated linear layers" in line
    assert "left to vLLM 2 attention layers (MLA)" in line


def test_biases_in_a_model_that_runs_through_transformers(tmp_path):
    gap, line = forked(run, tmp_path, "llama", "compressed-nvfp4", TILEFISH_VLLM="all")
    assert gap < FP16
    assert "took 2 attention layers, 2 gated linear layers" in line
