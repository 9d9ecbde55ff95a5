"""The end-to-end and eager races on small shapes, and the perplexity report."""

import json
import re
from functools import partial

import pytest
import torch
from race import attention, eager, end_to_end, record, stack
from race.contest import Options
from race.record import OURS, Goal
from render.races import speed_table

SMALL = stack.Sizes(layers=4, hidden=256, inner=768, heads=4, kv_heads=2)
CPU = torch.device("cpu")


@pytest.mark.parametrize("prefill", [False, True])
def test_both_sides_agree_with_fp64(prefill):
    torch.manual_seed(0)
    goal = Goal((end_to_end.PEER,))
    (row,) = end_to_end.race_stack(SMALL, 2, 64, prefill, goal, Options(CPU, rounds=1))
    assert row["us"].keys() == {OURS, end_to_end.PEER} and row["error_over_tolerance"] <= 1


@pytest.mark.parametrize("prefill", [False, True])
def test_wrong_attention_is_caught(prefill):
    def misses_a_quarter(q, k, v):
        return end_to_end._ours(q, k[:, 16:], v[:, 16:])

    torch.manual_seed(0)
    problem = end_to_end.Problem(SMALL, 2, 64, prefill, CPU)
    (call,) = problem.calls(problem.model.ours, misses_a_quarter, "bhsd")
    assert problem.expected().error(call()) > 2


@pytest.mark.cuda
def test_fused_glue_matches_plain():
    glue = pytest.importorskip("race.glue")
    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    rows = normal(6, 4096), normal(6, 4096), normal(4096)
    torch.testing.assert_close(glue.add_norm(*rows), stack.PLAIN.add_norm(*rows))
    qkv, tables = normal(6, 6144), stack.rope_tables(16, 128, torch.device("cuda"))
    caches = normal(2, 2, 8, 16, 128).transpose(2, 3)
    wanted = caches.clone()
    got, want = glue.rotate(qkv, *tables, *caches), stack.PLAIN.rotate(qkv, *tables, *wanted)
    torch.testing.assert_close((got, caches), (want, wanted))


def test_bytes_are_reported():
    (row,) = end_to_end.weigh(SMALL, Options(CPU))
    assert not record.is_wrong(row)
    assert "0.28x bf16's bytes (bar 0.3 met)" in speed_table([row | {"shape": "memory"}])


def test_eager_calls():
    rows = eager.race_calls(attention.small_shape(2, 16), Options(CPU, rounds=1))
    assert len(rows) == 2
    for row in rows:
        assert row["us"].keys() == {OURS, "flash"} and row["error_over_tolerance"] <= 1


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
