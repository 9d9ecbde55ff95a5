"""The perplexity report."""

import json
import re

import pytest
import torch


def test_perplexity_of_uniform_guesses_is_the_vocabulary_size():
    transformers = pytest.importorskip("transformers")
    import perplexity

    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval().half()
    perplexity.quantize_remaining_linears(model)
    model.lm_head.weight.data.zero_()
    assert perplexity.perplexity(model, torch.randint(50, (2, 8))) == pytest.approx(50, rel=1e-4)


def test_documented_perplexities_are_those_recorded(root):
    page = (root / "docs/pytorch.md").read_text()
    paths = list((root / "bench/results/perplexity").glob("*.json"))
    assert paths
    for path in paths:
        results = json.loads(path.read_text())
        (line,) = re.findall(rf"^\| `{re.escape(results['model'])}`.*", page, re.M)
        assert list(map(float, re.findall(r"\| ([\d.]+)", line))) == [
            *results["perplexity"].values()
        ]
