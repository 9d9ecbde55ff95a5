"""attn_implementation="tilefish" against eager attention in fp32."""

import pytest
import torch

import reference as ref
from models import (
    assert_logits,
    batch,
    check_generate,
    check_prefill,
    eager_copy,
    small_model,
    transformers,
)

attention_forward = pytest.importorskip("tilefish.transformers").attention_forward
pytestmark = pytest.mark.unpoisoned


@pytest.fixture(params=["llama", "mistral", "gemma2", "gpt_oss"])
def pair(request, device):
    model = small_model(request.param)
    wide = eager_copy(model)
    model.set_attn_implementation("tilefish")
    assert model.config._attn_implementation == "tilefish"
    return model.to(device), wide


def test_prefill(pair):
    for side in (None, "left", "right"):
        check_prefill(*pair, *batch(side))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(pair, cache):
    # Three tokens start inside the sliding window, and grow past it.
    for side, tokens in ((None, 11), ("left", 11), (None, 3)):
        check_generate(*pair, *batch(side, tokens), cache)


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
def test_right_padded_prefill_in_two_chunks(pair, cache):
    (model, wide), (ids, mask) = pair, batch("right")
    size = {"max_cache_len": 16} if cache == "StaticCache" else {}
    past = getattr(transformers, cache)(config=model.config, **size)
    chunks = [
        model(ids[:, a:b].to(model.device), mask[:, :b].to(model.device), None, past).logits.cpu()
        for a, b in ((0, 4), (4, 11))
    ]
    want = wide(ids, attention_mask=mask).logits
    assert_logits(torch.cat(chunks, 1)[mask == 1], want[mask == 1])


def test_encoder_and_decoder_with_position_bias():
    sizes = {"vocab_size": 96, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1}
    build = transformers.AutoModelForSeq2SeqLM.from_config
    model = build(transformers.T5Config(**sizes), attn_implementation="tilefish").eval().half()
    wide = build(transformers.T5Config(**sizes), attn_implementation="eager").eval()
    wide.load_state_dict(model.state_dict())
    for side in (None, "right"):
        ids, mask = batch(side)
        with torch.no_grad():
            assert_logits(model(ids, mask, ids[:, :6]).logits, wide(ids, mask, ids[:, :6]).logits)


def test_heads_of_512(device):
    model = small_model("llama", num_hidden_layers=1, head_dim=512)
    wide = eager_copy(model)
    model.set_attn_implementation("tilefish")
    check_prefill(model.to(device), wide, *batch("left"))


def test_whole_model_compiles():
    model, (ids, mask) = small_model("gemma2", num_hidden_layers=1), batch("left")
    model.set_attn_implementation("tilefish")
    wide = eager_copy(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    check_prefill(model, wide, ids, mask)


def test_what_it_cannot_do_raises():
    model, ids = small_model("llama", attention_dropout=0.1), batch(None)[0]
    model.set_attn_implementation("tilefish")
    with pytest.raises(NotImplementedError, match=r"dropout is 0\.1"):
        model.train()(ids)
    with pytest.raises(NotImplementedError, match="requires a gradient"):
        model.eval().requires_grad_()(ids)
    with pytest.raises(NotImplementedError, match=r"dtype=torch\.bfloat16"):
        model.float()(ids)


def test_unknown_keywords_are_refused():
    model, ids = small_model("llama"), batch(None)[0]
    model.set_attn_implementation("tilefish")
    harmless = {"token_type_ids": torch.zeros_like(ids), "output_hidden_states": True, "new": None}
    assert model(ids, **harmless).logits.equal(model(ids).logits)
    for value in (ids, 30.0, False):
        with pytest.raises(NotImplementedError, match="LlamaAttention was given new="):
            model(ids, new=value)


@pytest.mark.parametrize("form", ["none", "bool", "additive"])
def test_indices_choose_the_keys(form):
    q, k, v = ref.qkv("cpu", torch.float16, 2, 9, 9)
    indices, causal = torch.randint(-1, 10, (2, 9, 4)), torch.ones(1, 1, 9, 9).tril()
    mask = {"none": None, "bool": causal.bool(), "additive": causal.log()}[form]
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out, _ = attention_forward(torch.nn.Module(), *heads_first, mask, indices=indices)
    chosen = (indices[..., None] == torch.arange(9)).any(2)[:, None]
    ref.assert_attention(out, ref.attention(q, k, v, causal=True, mask=chosen)[0])


def test_an_fp32_model_runs_under_autocast(device):
    model, (ids, mask) = small_model("llama").float(), batch("left")
    wide = eager_copy(model)
    model.set_attn_implementation("tilefish")
    with torch.autocast(device, torch.float16):
        got = model.to(device)(ids.to(device), mask.to(device)).logits.cpu()
    assert_logits(got[mask == 1], wide(ids, mask).logits[mask == 1])


def test_gpt2():
    name = "openai-community/gpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float16, attn_implementation="tilefish"
        ).requires_grad_(False)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    for layer in model.modules():
        if isinstance(layer, transformers.Conv1D):  # PyTorch's fp16 CPU product prefers this order
            layer.weight.data = layer.weight.T.contiguous().T
    wide = eager_copy(model)
    texts = ["The fish lives in a deep", "The capital of"]
    for side in ("right", "left"):
        tokens = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        # GPT-2's logits are near -100, where fp16 steps by 0.06.
        check_prefill(model, wide, tokens.input_ids, tokens.attention_mask, tolerance=0.1)
    for cache in ("dynamic", "static"):
        check_generate(model, wide, tokens.input_ids, tokens.attention_mask, cache, 3, 0.1)
