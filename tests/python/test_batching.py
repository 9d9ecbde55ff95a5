"""generate_batch against eager attention in fp32, or its refusal."""

import pytest
import torch

from models import eager_copy, small_model, transformers

adapter = pytest.importorskip("tilefish.transformers")
pytestmark = pytest.mark.unpoisoned
HAS_HOOK = adapter._batching.HAS_HOOK


def generate_batch(model, prompts):
    """Few tokens a batch, so that prompts are split and meet other requests' decoding."""
    return model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(max_new_tokens=6, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=64, block_size=8, max_batch_tokens=16, return_logprobs=True
        ),
        progress_bar=False,
    )


@pytest.mark.skipif(not HAS_HOOK, reason="this transformers has no hook for continuous batching")
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_generate_batch(device, family, monkeypatch):
    model = small_model(family)
    wide, paged, real = eager_copy(model), [], adapter._batching.attention_varlen
    model.to(device).set_attn_implementation("tilefish")
    if family == "llama":
        adapter.optimize(model)
    monkeypatch.setattr(
        adapter._batching,
        "attention_varlen",
        lambda *args, **given: (
            paged.append(given["block_table"] is not None) or real(*args, **given)
        ),
    )
    prompts = [torch.randint(1, 96, (length,)).tolist() for length in (3, 21, 9, 1)]
    results = list(generate_batch(model, prompts).values())
    assert sorted(result.prompt_ids for result in results) == sorted(prompts)
    for result in results:
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens])
        want = wide(tokens).logits[0, -7:-1].log_softmax(-1).gather(1, tokens[0, -6:, None])
        torch.testing.assert_close(torch.tensor(result.logprobs), want[:, 0], rtol=0, atol=0.02)
    assert any(paged) and model.config._attn_implementation == "tilefish"


@pytest.mark.skipif(HAS_HOOK, reason="this transformers has a hook for continuous batching")
def test_it_is_refused_without_a_hook_and_sdpa_remains():
    model = small_model("llama")
    adapter.optimize(model)
    model._supports_flash_attn = False  # or transformers would switch to it, where it finds one
    with pytest.raises(NotImplementedError, match="has no hook for Tilefish's attention"):
        generate_batch(model, [[1, 2, 3]])
    model.set_attn_implementation("sdpa")
    (result,) = generate_batch(model, [[1, 2, 3]]).values()
    assert len(result.generated_tokens) == 6
