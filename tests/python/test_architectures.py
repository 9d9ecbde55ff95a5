"""attn_implementation="tilefish" gives eager's results, or refuses, on any architecture.

A few of each kind run by default. TILEFISH_ALL_ARCHITECTURES=1 runs all that transformers has.
"""

import os
import warnings

import pytest
import torch

from architectures import SIZES, WIDE_SIZES, build, run
from models import transformers
from reference import assert_within

adapter = pytest.importorskip("tilefish.transformers")
pytestmark = pytest.mark.unpoisoned

OWN_ATTENTION = ["bloom", "mpt", "xglm", "mpnet", "longformer"]
# These call ours, but some of their layers do not, or they edit the mask, or misstate causality.
NEED_MASKS = ["bigbird_pegasus", "deepseek_v4", "nllb-moe", "pegasus_x", "doge", "umt5"]
NEED_MASKS += ["paligemma", "splinter", "aimv2_text_model", "phi4_multimodal_vision"]
TAKE_SDPA_MASKS = ["llama", "gpt_oss", "gemma2", "qwen3_moe", "bert", "bart", "llava"]


def results(model):
    return torch.cat([run(model, padded).flatten() for padded in (False, True)])


def eager_results(name, sizes=SIZES):
    """Eager's results in fp32, and a bound from its own error in fp16."""
    model = build(name, sizes=sizes)
    if not any("Att" in type(module).__name__ for module in model.modules()):
        raise LookupError(f"{name} has no attention")
    want = results(model)
    noise = (results(model.half()) - want).abs().max()
    assert noise.isfinite(), f"{name} is not finite in fp16, even with eager attention"
    return want, max(3 * noise, 0.02 * want.std())


@pytest.fixture
def masks(monkeypatch):
    """The masks of the calls that reach the library."""
    seen = []

    def attention(*tensors, mask, **options):
        seen.append(mask)
        return real(*tensors, mask=mask, **options)

    real = adapter._attention.attention
    monkeypatch.setattr(adapter._attention, "attention", attention)
    return seen


@pytest.mark.parametrize("name", OWN_ATTENTION)
def test_a_model_with_its_own_attention_keeps_it(name, masks):
    with pytest.warns(UserWarning, match="uses its own attention"):
        got = results(build(name, "tilefish").half())
    assert_within(got, *eager_results(name))
    assert not masks


@pytest.mark.parametrize("name", NEED_MASKS + TAKE_SDPA_MASKS)
def test_a_model_that_calls_ours(name, masks):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*uses its own attention")
        got = results(build(name, "tilefish").half())
    assert_within(got, *eager_results(name))
    assert masks
    if name in TAKE_SDPA_MASKS:
        assert {getattr(mask, "dtype", None) for mask in masks} == {None, torch.bool}


def test_keys_chosen_by_an_indexer():
    assert_within(results(build("glm_moe_dsa", "tilefish").half()), *eager_results("glm_moe_dsa"))


def test_minimax_block_indices_are_refused():
    model = build("minimax_m3_vl_text", "tilefish", layer_types=["minimax_m3_sparse"] * 4)
    with pytest.raises(NotImplementedError, match="block_indices="):
        results(model.half())


@pytest.mark.skipif(
    "TILEFISH_ALL_ARCHITECTURES" not in os.environ, reason="TILEFISH_ALL_ARCHITECTURES is not set"
)
@pytest.mark.filterwarnings("ignore")
def test_every_architecture():
    matched, wrong = [], []
    # With random weights, VITS makes very long audio.
    for name in sorted({*transformers.CONFIG_MAPPING.keys()} - {"vits"}):
        for sizes in (SIZES, WIDE_SIZES):
            try:
                want, bound = eager_results(name, sizes)
            except Exception:  # it has no attention, or cannot run at this size on these inputs
                continue
            try:
                error = (results(build(name, "tilefish", sizes).half()) - want).abs().max()
                (matched if error <= bound else wrong).append(name)
            except (KeyError, NotImplementedError, ValueError) as refusal:
                print(f"{name} refuses: {refusal!r}")
            break
    print(f"{len(matched)} match eager attention")
    assert not wrong and len(matched) > 200
