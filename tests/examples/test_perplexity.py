"""The perplexity report."""

import json
import math

import pytest
import torch
from render import perplexity as render

import tilefish


@pytest.mark.parametrize("fp8", [False, True])
def test_perplexity_of_uniform_guesses_is_the_vocabulary_size(fp8):
    transformers = pytest.importorskip("transformers")
    import perplexity

    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval().half()
    perplexity.replace_linears(model, "mxfp4", fp8)
    model.lm_head.weight.data.zero_()
    got = perplexity.losses(model, torch.randint(50, (2, 8)))
    assert got == pytest.approx([math.log(50)] * 2, rel=1e-4)


def test_the_emulation_rounds_as_the_header_says():
    pytest.importorskip("transformers")
    import perplexity

    assert perplexity.rows_in_fp8(torch.tensor([[-896, 34, 38]])).tolist() == [[-896, 32, 40]]
    codes = torch.full((1, 32), 0x72, dtype=torch.uint8)  # 1 and 6 in turns
    ones = torch.full((1, 4), 0x38, dtype=torch.uint8)
    got = perplexity.weights_in_fp8(tilefish.NVFP4(codes, ones, 2.0).prepack())
    assert got[0, :2].tolist() == [2 * 6 * 11 / 64, 12]
    scales = torch.tensor([[127, 110]], dtype=torch.uint8)  # 1 falls to a quarter of 2^-9
    got = perplexity.weights_in_fp8(tilefish.MXFP4(codes, scales))
    assert got[0, 30:34].tolist() == [1, 6, 0, 2**-14]


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4"])
def test_every_linear_of_an_fp8_model_rounds_its_rows(name):
    transformers = pytest.importorskip("transformers")
    import perplexity

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval().half()
    perplexity.replace_linears(model, name, True)
    linears = [module for key, module in model.named_modules() if key.endswith("_proj")]
    rows = torch.zeros(2, 64, dtype=torch.float16)
    rows[:, 0], rows[:, 1] = 448, torch.tensor([31.25, 33.75])  # both round to 32
    called = []
    for linear in linears:
        assert linear(rows[:1]).equal(linear(rows[1:]))
        linear.register_forward_hook(lambda module, *_: called.append(module))
    perplexity.losses(model, torch.randint(50, (1, 8)))
    assert len(called) == 7


def test_the_table_gives_fp8s_cost_and_its_error(tmp_path):
    record = {"model": "m", "windows": 2, "length": 8, "text": "t"}
    record["perplexity"] = {"A, exact": 20.09, "A, emulated FP8": 20.49}
    losses = {"A, exact": [2.0, 4.0], "A, emulated FP8": [2.01, 4.03]}
    path = tmp_path / "m.json"
    path.write_text(json.dumps(record | {"format": 2, "losses": losses}))
    assert "| A, emulated FP8 | 20.49 | +2.0% ± 1.0% |" in [*render.sections(path)][1]
    path.write_text(json.dumps(record | {"perplexity": {"and NVFP4 MLPs": 13.76}}))  # as released
    assert "| and NVFP4 MLPs | 13.76 |  |" in [*render.sections(path)][1]
    path.write_text(json.dumps(record | {"format": 3}))
    with pytest.raises(ValueError, match="format is 3"):
        [*render.sections(path)]
