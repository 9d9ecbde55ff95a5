"""The benchmark of generate(), at a toy's size, and its table."""

import json
from argparse import Namespace

import pytest
from render import generate as render


@pytest.fixture
def generate():
    pytest.importorskip("transformers")
    import generate

    return generate


TINY = Namespace(device="cpu", batch=2, prompt=12, tokens=4, modes=["plain", "static"])


@pytest.mark.parametrize("contender", ["bf16", "fp8"])
def test_a_contender_is_checked_and_timed(generate, contender):
    generate.warm_up("tiny", contender, TINY)
    assert all(time > 0 for mode in TINY.modes for time in generate.measure(mode).values())


def test_wrong_logits_are_not_timed(generate, monkeypatch):
    real = generate.tilefish.transformers.optimize

    def faulty(model):
        model.model.norm.weight[::2] = 0
        return real(model)

    monkeypatch.setattr(generate.tilefish.transformers, "optimize", faulty)
    with pytest.raises(ValueError, match="logits of the plain mode are off"):
        generate.warm_up("tiny", "optimized", TINY)


def test_the_table_compares_each_mode_with_its_own_baseline(tmp_path):
    common = {"model": "M", "batch": 1, "prompt": 2048}
    rows = [
        {"mode": "plain", "contender": render.BASELINE, "prefill_ms": 60, "step_ms": 20},
        {"mode": "static", "contender": render.BASELINE, "prefill_ms": 60, "step_ms": 8},
        {"mode": "plain", "contender": "A", "error": "ValueError()"},
        {"mode": "static", "contender": "A", "prefill_ms": 40, "step_ms": 4},
    ]
    record = {"format": 1, "device": "D", "versions": {}, "rows": [common | row for row in rows]}
    (path := tmp_path / "record.json").write_text(json.dumps(record))
    lines = list(render.sections(path))[1].splitlines()
    assert lines[3] == "| Plain | A | failed | failed |"
    assert lines[5] == "| Static cache, compiled | A | 40.00 (1.50x) | 4.00 (2.00x) |"
