"""Log-probabilities of the whole vocabulary from a real engine, against transformers in fp32."""

import pytest
import small_models
from engines import BF16, FP16, ON_GPU, forked, generate, largest_gap, logged, prompts, start
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

ALL = {"TILEFISH_VLLM": "all"}


def check_one_copy(model):
    layers = [module for module in model.modules() if hasattr(module, "tilefish")]
    tensors = [x for layer in layers for x in (*layer.parameters(), *layer.buffers())]
    held = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    weights = [m for layer in layers for m in layer.modules() if hasattr(m, "matrix")]
    assert sum(held.values()) <= 1.1 * sum(m.matrix.nbytes for m in weights)  # biases are the rest


def compare(folder, architecture, kind, storage, options):
    served, twin = small_models.write(folder, architecture, kind, **storage)
    llm = start(served, **options)
    results = generate(llm, prompts())
    if "tensor_parallel_size" in options:
        llm.llm_engine.engine_core.shutdown()
    else:
        llm.apply_model(check_one_copy)
    return largest_gap(twin, results)


@pytest.fixture
def run(tmp_path, capfd):
    """Returns the largest gap, and the plug-in's one line."""

    def run(architecture, kind=None, storage=None, variables=ALL, **options):
        gap = forked(compare, tmp_path, architecture, kind, storage or {}, options, **variables)
        print(output := capfd.readouterr().out)
        (line,) = logged(output)
        return gap, line

    return run


def test_window_and_softcap(run):
    gap, line = run("gemma2", "modelopt", dtype="bfloat16", attention_backend="CUSTOM")
    assert gap < BF16
    assert line == (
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
        ("gptq", {}, "GPTQ"),
        ("awq", {"symmetric": False}, "AWQ"),
    ],
)
def test_linears_and_experts_of_each_dialect(run, kind, storage, name):
    gap, line = run("qwen3_moe", kind, storage)
    linears, left = (3, 3) if kind == "modelopt-mixed" else (5, 1)
    assert gap < FP16
    assert (
        f"took 2 attention layers, 1 expert layer ({name}), 1 gated linear layer ({name}), "
        f"{linears} linear layers ({name}); left to vLLM {left} linear layer"
    ) in line


def test_sinks_and_clamped_experts(run):
    gap, line = run("gpt_oss", "gpt-oss", dtype="bfloat16")
    assert gap < BF16
    assert "took 2 attention layers, 2 expert layers (gpt-oss MXFP4);" in line


def test_chunked_attention_and_weights_before_the_experts(run):
    gap, line = run("llama4_text", "modelopt", enforce_eager=True)  # vLLM has no full graph for it
    assert gap < FP16
    assert "took 2 attention layers, 2 expert layers" in line


def test_mla(run, monkeypatch):
    if not ON_GPU:  # vLLM's own write to the latent cache, in place of its CUDA kernel
        monkeypatch.setattr(MLACommonImpl, "do_kv_cache_update", CPUMLAImpl.do_kv_cache_update)
    gap, line = run("deepseek_v3", "modelopt")
    assert gap < FP16
    assert "took 2 attention layers (MLA's decode), 1 expert layer (ModelOpt NVFP4)" in line


def test_an_fp8_cache(run):
    """Its rounding dominates the gap. test_steps.py holds the same calls to fp64."""
    gap, line = run("qwen3_moe", "modelopt", kv_cache_dtype="fp8")
    assert FP16 < gap < 0.5
    assert "took 2 attention layers" in line


def test_biases_in_a_model_that_runs_through_transformers(run):
    gap, line = run("llama", "compressed-nvfp4")
    assert gap < FP16
    assert "took 2 attention layers, 2 gated linear layers" in line


def test_torch_compile(run):
    passes = {"fuse_act_quant": False, "fuse_norm_quant": False}  # which need vLLM's CUDA code
    config = {"custom_ops": ["none"], "mode": "VLLM_COMPILE", "pass_config": passes}
    config["compile_sizes"] = []
    if ON_GPU:
        config = {"mode": "VLLM_COMPILE", "cudagraph_capture_sizes": [4, 16]}
    gap, line = run("qwen3_moe", "modelopt", enforce_eager=False, compilation_config=config)
    assert gap < FP16
    assert "took 2 attention layers, 1 expert layer" in line


@pytest.mark.skipif(ON_GPU, reason="the ranks are two processes on the CPU")
@pytest.mark.parametrize(
    "architecture, kind, storage, options",
    [
        ("qwen3_moe", "modelopt", {}, {"enable_expert_parallel": True}),
        ("qwen3_moe", "modelopt", {}, {}),
        ("qwen3_moe", "awq", {"symmetric": False}, {}),
        ("qwen3_moe", "compressed-int4", {"group": None, "symmetric": False}, {}),
        ("gpt_oss", "gpt-oss", {}, {"dtype": "bfloat16"}),  # three blocks for two ranks
    ],
    ids=["expert", "tensor", "tensor-awq", "tensor-whole-rows", "tensor-gpt-oss"],
)
def test_two_ranks(run, architecture, kind, storage, options):
    variables = ALL | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    gap, line = run(architecture, kind, storage, variables, tensor_parallel_size=2, **options)
    assert gap < (BF16 if "dtype" in options else FP16)
    assert "took 2 attention layers" in line
    assert "expert layer" in line.partition(";")[0]
