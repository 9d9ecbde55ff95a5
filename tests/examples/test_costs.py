"""bench/costs on timings that the cost models themselves make, from constants that were moved."""

import json
from random import Random
from statistics import fmean

import pytest

np = pytest.importorskip("numpy")
pytest.importorskip("scipy")

from costs import cases  # noqa: E402
from costs.__main__ import listed, shortlist  # noqa: E402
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
    names = {case: shortlist(model.offers(search), 16) for case, search in searches.items()}
    # By name, so that a new constant leaves the others' moves as they are.
    moves = [Random(f"{each.file} {each.name}").gauss(0, 0.4) for each in model.constants]
    model.set(start * np.exp(moves))
    for case, search in searches.items():
        costs, unit = model.offers(search), rng.uniform(0.5, 2) / 1700
        lines.append(line(case, {name: unit * costs[name] for name in names[case]}))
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
    offers = list(model.offers(model.search(DECODE)))[:2]
    names = ["sm90_gone", *(model.plan(DECODE, name, 0)[1] for name in offers)]
    (tmp_path / "t").write_text(line(DECODE, dict.fromkeys(names, 1.0)))
    (case,), refused = read(model, [tmp_path / "t"])
    assert refused == 1 and list(case.us) == names[1:]


def test_fp8_competes_with_exact(model):
    for tokens in (1, 4096):
        case = f"gemm --m {tokens} --prepacked 2 --precision fp8"
        search, pick = model.plan(case, None, 0)
        names = shortlist(model.offers(search), 20)
        assert {"_fp8" in name for name in names} == {False, True}
        assert model.plan(case, names[0], 0)[1] == pick


def test_short_cases_are_listed_first_and_given_candidates_are_kept(model):
    long, middle, short = (f"gemm --m {m} --prepacked 2" for m in (8192, 512, 1))
    lines = listed(model, [long, "# none", f"{middle};mine,splits=2", f"{short}  # one token"], 5)
    assert [line.split(";")[0] for line in lines] == [short, middle, long]
    assert lines[1] == f"{middle};mine,splits=2" and lines[2].count(";") == 5


def test_a_name_may_leave_choices_open(model, tmp_path):
    case = "gemm --m 300 --prepacked 2"
    pick = model.plan(case, None, 0)[1]
    name = pick.partition(",")[0]
    (tmp_path / "t").write_text(line(case, {name: 3.0, f"{name},tokens=16,band=3": 2.0}))
    (found,) = picks(model, read(model, [tmp_path / "t"])[0], model.values)
    assert (found.variant, found.timed, found.regret) == (pick, True, 1.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (line(DECODE, {"a": 1})[:-9], "t:1 is not a line"),
        (line(DECODE, {"a": 0}), "t:1 is not a line"),
        (line(DECODE, {"a": 1}, sms=114), "a GPU of 114 SMs"),
        (line("nothing --m 1", {"a": 1}), "no such operator"),
        (line("moe --tokens 1", {"a": 1}), "as a grouped gemm"),
    ],
)
def test_bad_timings_are_refused(model, tmp_path, text, message):
    (tmp_path / "t").write_text(text)
    with pytest.raises(Refused, match=message):
        read(model, [tmp_path / "t"])
