"""The engine benchmark runs, on tiny models. Its speeds are not judged."""

import json

import pytest
from engine.__main__ import main
from engines import FP16, SMALL, forked


def record(folder, model, *engines):
    options = json.dumps(SMALL)  # in fp16: Triton's interpreter gets bf16 wrong
    words = [*engines, f"--model={model}", f"--options={options}", f"--output={folder}/out.json"]
    status = forked(
        main,
        [*words, "--rounds=1"],
    )
    return status, json.loads((folder / "out.json").read_text())["engines"]


def test_our_attention_against_the_stock_engine(tmp_path):
    status, engines = record(tmp_path, "tiny", "bf16-stock", "bf16-attention")
    assert status == 0
    assert "TilefishAttention" in engines["bf16-attention"]["kernels"]
    assert "TilefishAttention" not in engines["bf16-stock"]["kernels"]
    assert engines["bf16-attention"]["largest_gap"] < FP16
    assert engines["bf16-attention"]["cases"].keys() == {"2x8"}


def test_an_engine_that_fails_spares_the_others(tmp_path):
    status, engines = record(tmp_path, "tiny-moe", "nvfp4-marlin", "nvfp4-tilefish")  # no GPU
    assert status == 1
    assert "error" in engines["nvfp4-marlin"]
    assert "TilefishModelOptExpertsMethod" in engines["nvfp4-tilefish"]["kernels"]
    best, *_, fifth = sorted(engines["nvfp4-tilefish"]["answers"][0][0]["logprobs"].values())[::-1]
    assert best - fifth > 0.01, "the seeded weights give flat answers"


def test_a_record_is_never_overwritten(tmp_path, capsys):
    (path := tmp_path / "out.json").write_text("kept")
    with pytest.raises(SystemExit):
        main(["bf16-stock", f"--output={path}"])
    assert "must be a new file" in capsys.readouterr().err
    assert path.read_text() == "kept"
