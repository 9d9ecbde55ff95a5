"""optimize(model) against the same weights with eager attention in fp32."""

import copy
import io
from types import MethodType

import pytest
import torch

from checkpoints import assert_same_state, load
from models import (
    SIZES,
    assert_logits,
    batch,
    check_generate,
    check_prefill,
    eager_copy,
    small_model,
    transformers,
)
from tilefish.nn import Experts, GatedMLP, QuantizedLinear, convert_mlps

adapter = pytest.importorskip("tilefish.transformers")
optimize = adapter.optimize
pytestmark = pytest.mark.unpoisoned

ALL = ("qkv", "norms", "rotation", "append")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
}


def pair(family="llama", device="cpu", global_scale=False):
    """A model and its fp32 copy. A global scale, or None for their own, quantises its layers."""
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float16, experts_implementation="eager"
    )
    for name, x in model.eval().requires_grad_(False).named_parameters():
        if x.dim() == 1:
            x.normal_(float("norm" in name), 0.2)
    wide = eager_copy(model)
    for name, dense in list(model.named_modules()):
        if global_scale is not False and name.endswith("_proj"):
            layer = QuantizedLinear.from_dense(dense, global_scale=global_scale)
            wide.get_submodule(name).weight.copy_(layer.matrix.dequantize())
            model.set_submodule(name, layer.eval())
    return model.to(device), wide


@pytest.fixture
def calls(monkeypatch):
    """For each call of attention from the fast path, whether it had a mask."""
    seen = []
    for name in ("attention", "attention_varlen"):

        def spy(*args, real=getattr(adapter._decoder, name), **options):  # noqa: B008
            seen.append("mask" in options)
            return real(*args, **options)

        monkeypatch.setattr(adapter._decoder, name, spy)
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family):
    model, wide = pair(family)
    windowed = {"mistral": (0, 1), "qwen2": (1,)}.get(family, ())
    want = {f"model.layers.{i}": ALL[:3] if i in windowed else ALL for i in (0, 1)}
    assert optimize(model) == want == optimize(model)
    check_prefill(model, wide, *batch("right"))
    for cache, side in (("dynamic", "left"), ("static", None)):
        check_generate(model, wide, *batch(side), cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("global_scale", [2e-4, None], ids=["one scale", "three scales"])
def test_decoding_goes_by_lengths(device, cache, global_scale, calls):
    model, wide = pair("qwen3", device, global_scale)
    assert set(optimize(model.train()).values()) == {ALL}  # as from_config leaves it
    for side, masked in ((None, 0), ("left", 2)):
        calls.clear()
        check_generate(model, wide, *batch(side), cache)
        assert calls == [True] * masked + [False] * (8 - masked)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_mask_with_holes_is_kept(cache, calls):
    (model, wide), (ids, mask) = pair(), batch("left")
    mask[0, 3] = 0
    optimize(model)
    check_generate(model, wide, ids, mask, cache)
    assert calls == [True] * 8


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_beam_search(device, cache):
    (model, wide), (ids, mask) = pair(device=device), batch("left")
    optimize(model)
    result = model.generate(
        ids.to(device), attention_mask=mask.to(device), max_new_tokens=5, num_beams=3,
        num_return_sequences=3, length_penalty=0.0, cache_implementation=cache,
        disable_compile=True, output_scores=True, return_dict_in_generate=True,
    )  # fmt: skip
    tokens = result.sequences.cpu()
    mask = torch.nn.functional.pad(mask.repeat_interleave(3, 0), (0, 5), value=1)
    logits = wide(tokens, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, -6:-1]
    want = logits.log_softmax(-1).gather(2, tokens[:, -5:, None]).sum((1, 2))
    torch.testing.assert_close(result.sequences_scores.cpu(), want, rtol=0, atol=0.03)


def test_a_dynamic_cache_grows_and_can_be_copied_and_cropped():
    (model, wide), ids = pair(), torch.randint(1, 96, (2, 280))
    optimize(model)
    want, cache = wide(ids).logits, transformers.DynamicCache()

    def feed(cache, start, end, tokens=ids):
        return model(tokens[:, start:end], past_key_values=cache).logits

    with torch.inference_mode():
        feed(cache, 0, 4)
    feed(cache, 4, 5)
    memory = cache.layers[0].keys.data_ptr()
    assert_logits(feed(cache, 5, 6), want[:, 5:6])
    assert cache.layers[0].keys.data_ptr() == memory
    twin = copy.deepcopy(cache)
    feed(cache, 6, 9, ids.flip(0))
    cache.crop(-3)
    for own in (cache, twin):
        assert_logits(feed(own, 6, 7), want[:, 6:7])
    assert_logits(feed(cache, 7, 280), want[:, 7:])
    assert_logits(model(ids[:, :9], use_cache=False).logits, want[:, :9])


def test_a_static_cache_that_does_not_fit():
    model, ids = pair()[0], batch(None)[0]
    optimize(model)
    cache = transformers.StaticCache(config=model.config, max_cache_len=12)
    model(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="holds 3 sequences; expected 2"):
        model(ids[:2, :1], past_key_values=cache)
    with pytest.raises(RuntimeError, match="static cache is full"):
        model(ids[:, :2], past_key_values=cache)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="it cannot trace transformers' decorators")
@pytest.mark.parametrize("side", [None, "left"])
def test_a_static_step_compiles_whole_and_once(device, side):
    (model, wide), (ids, mask), graphs = pair("qwen3", device, None), batch(side), []
    optimize(model)
    if side is None:
        model(ids.to(device), output_hidden_states=True)  # which leaves transformers' hooks behind
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    check_generate(model, wide, ids, mask, "static", compile_config=config, disable_compile=False)
    assert len(graphs) == 1 and "kv_append" in graphs[0].code


@pytest.mark.parametrize("global_scale", [False, 2e-4, None])
def test_the_state_keeps_its_names_and_values(tmp_path, global_scale):
    model, wide = pair("qwen2", global_scale=global_scale)
    before, size = copy.deepcopy(model), model.get_memory_footprint()
    optimize(model)
    assert model.get_memory_footprint() <= size + 64
    assert_same_state(model, before)
    model.save_pretrained(tmp_path)
    assert_same_state(load(tmp_path), before)

    other, other_wide = pair("qwen2", global_scale=None if global_scale else global_scale)
    stored = io.BytesIO()
    torch.save(model, stored)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    model.load_state_dict(other.state_dict())
    check_prefill(model, other_wide, *batch("left"))
    for twin in twins:
        check_generate(twin, wide, *batch("left"), "dynamic")


def test_what_the_fast_path_is_not_written_for_still_works():
    (model, wide), ids = pair(), batch(None)[0]
    optimize(model)
    got, want = (x(ids, output_hidden_states=True).hidden_states for x in (model, wide))
    torch.testing.assert_close(torch.stack(got).float(), torch.stack(want), rtol=0, atol=0.03)
    embedded = model.generate(inputs_embeds=model.model.embed_tokens(ids), max_new_tokens=2)
    assert embedded.equal(model.generate(ids, max_new_tokens=2)[:, -2:])
    with pytest.raises(NotImplementedError, match="was given new="):
        model(ids, new=1)
    assert_logits(model(ids, is_causal=False).logits, wide(ids, is_causal=False).logits)
    model.set_attn_implementation("eager")
    assert_logits(model.float()(ids).logits, wide(ids).logits, 1e-3)


@pytest.mark.parametrize("change", ["hook", "replace"])
@pytest.mark.parametrize("name", ["self_attn.v_proj", "self_attn.o_proj", "input_layernorm"])
def test_later_changes_to_a_layer_count(name, change):
    (model, wide), name = pair(global_scale=None), f"model.layers.0.{name}"
    optimize(model)
    for x in (model, wide):
        if change == "hook":  # it expects [batch, seq, width]
            x.get_submodule(name).register_forward_hook(lambda _, args, out: out.flip(2))
        else:
            x.set_submodule(name, torch.nn.Sequential(x.get_submodule(name), torch.nn.ReLU()))
    check_generate(model, wide, *batch("left"), "static")
    with pytest.warns(UserWarning, match=r"layers\.0: left alone, since it was changed"):
        assert list(optimize(model)) == ["model.layers.1"]


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_kernels_from_the_hub_are_no_obstacle(family):
    """from_pretrained gives them to a GPU model's norms and activations. The probes are fp32."""

    def forward(module, x):
        assert x.dtype != torch.float32, "this kernel runs only on the model's device"
        return type(module).forward(module, x)

    model = pair(family)[0]
    swapped = [x for name, x in model.named_modules() if name.endswith(("norm", "act_fn"))]
    for module in swapped:
        module.forward, module._kernel_repo = MethodType(forward, module), "a repository"
    assert len(convert_mlps(model)) == 2
    assert sum(isinstance(x, GatedMLP | Experts) for x in model.modules()) == 2
    assert list(optimize(model).values()) == [ALL, ALL]
    assert all(module.forward.__func__ is forward for module in swapped)


def test_a_layer_with_pruned_heads():
    model, wide = pair()
    for module in (model.model.layers[0].self_attn, wide.model.layers[0].self_attn):
        module.q_proj.weight.data = module.q_proj.weight[:128]
        module.o_proj.weight.data = module.o_proj.weight[:, :128]
        module.q_proj.out_features, module.num_key_value_groups = 128, 1
    assert set(optimize(model).values()) == {ALL}
    check_generate(model, wide, *batch("left"), "dynamic")


def test_other_layers_are_left_alone(monkeypatch):
    model, wide = pair()
    model.model.layers[1].self_attn.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match=r"^model\.layers\.1: left alone, since it has hooks"):
        assert list(optimize(model)) == ["model.layers.0"]
    for cache in ("dynamic", "static"):
        check_generate(model, wide, *batch("left"), cache)

    model = pair("qwen3")[0]
    model.model.layers[0].self_attn.k_norm.variance_epsilon = 0.01
    with pytest.warns(UserWarning, match="differ in their epsilon"):
        assert list(optimize(model)) == ["model.layers.1"]

    model = pair()[0]
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", lambda x: x)
    with pytest.warns(UserWarning, match="computes something else"):
        assert not optimize(model)
    assert model.config._attn_implementation == "sdpa"
    with pytest.warns(UserWarning, match="Gemma2ForCausalLM is left alone"):
        assert not optimize(small_model("gemma2"))
    with pytest.warns(UserWarning, match=r"torch\.float32"):
        assert not optimize(wide)
