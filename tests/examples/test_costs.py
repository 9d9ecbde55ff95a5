"""bench/costs on timings that the cost models themselves make, from constants that were moved."""

import json
from statistics import fmean

import pytest

np = pytest.importorskip("numpy")
pytest.importorskip("scipy")

from costs import cases  # noqa: E402
from costs.__main__ import shortlist  # noqa: E402
from costs.fit import fit, picks, read  # noqa: E402
from costs.model import Model, Refused, rewritten  # noqa: E402

DECODE = "attention --batch 64 --heads 32 --kv-heads 8 --seq-q 1 --seq-k 2048 --dim 128"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


def line(case, us, **more):
    return json.dumps({"sms": 132, "bandwidth": 0, "case": case, "us": us} | more) + "\n"


@pytest.mark.parametrize("operator", cases.KINDS)
def test_a_fit_finds_the_picks_of_moved_costs(model, operator, tmp_path):
    start, rng, lines = model.values, np.random.default_rng(0), []
    searches = {case: model.search(case) for case in cases.draw(operator, 60, seed=1)}
    listed = {case: shortlist(model.offers(search), 16) for case, search in searches.items()}
    model.set(start * np.exp(rng.normal(0, 0.3, len(start))))
    for case, search in searches.items():
        costs, unit = model.offers(search), rng.uniform(0.5, 2) / 1700
        lines.append(line(case, {name: unit * costs[name] for name in listed[case]}))
    model.set(start)
    (tmp_path / "timings.jsonl").write_text("".join(lines))

    timed, refused = read(model, [tmp_path / "timings.jsonl"])
    before, after = (
        fmean(pick.regret for pick in picks(model, timed, values)) - 1
        for values in (start, fit(model, timed))
    )
    assert not refused and (model.values == start).all()
    assert before > 0.003 and after < before / 3


def test_every_constant_is_found_in_the_sources(model, root):
    old = model.values
    texts = rewritten(model.constants, old, 2 * old)
    for constant, value in zip(model.constants, old, strict=True):
        assert float(constant.find(texts[constant.file])[1]) == pytest.approx(2 * value)
    named = sum(path.read_text().count("\nTLF_COST(") for path in root.glob("src/**/*.c"))
    assert named == sum(constant.file.suffix == ".c" for constant in model.constants)
    with pytest.raises(Refused, match=", not "):
        rewritten(model.constants, 3 * old, old)


def test_a_timing_is_priced_at_its_own_memory_speed(model):
    slow, fast = model.price([model.search(DECODE, None, speed) for speed in (1e12, 2e12)])
    assert 1.5 < slow / fast <= 2


def test_a_variant_that_is_gone_is_counted(model, tmp_path):
    names = ["sm90_gone", *list(model.offers(model.search(DECODE)))[:2]]
    (tmp_path / "t").write_text(line(DECODE, dict.fromkeys(names, 1.0)))
    (case,), refused = read(model, [tmp_path / "t"])
    assert refused == 1 and list(case.us) == names[1:]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (line(DECODE, {"a": 1})[:-9], "t:1 is not a line"),
        (line(DECODE, {"a": 0}), "t:1 is not a line"),
        (line(DECODE, {"a": 1}, sms=114), "a GPU of 114 SMs"),
        (line("nothing --m 1", {"a": 1}), "no such operator"),
    ],
)
def test_bad_timings_are_refused(model, tmp_path, text, message):
    (tmp_path / "t").write_text(text)
    with pytest.raises(Refused, match=message):
        read(model, [tmp_path / "t"])
