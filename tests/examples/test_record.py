"""Judging goals, merging records and rendering them, on made-up times."""

import json
from xml.etree import ElementTree

import pytest
import report
from race import record
from race.record import OURS, THROUGHPUT, Goal
from render import chart, races


def row(shape, ours=10.0, peer=20.0, suite="attention-decode", **more):
    us = {name: time for name, time in ((OURS, ours), ("cuDNN", peer)) if time}
    goals = [record.judge(Goal(("cuDNN",), 1.5, 3.0), us, 1e9)]
    return {"suite": suite, "shape": shape, "us": us, "goals": goals} | more


def results(*rows, **changes):
    return {
        "backend": "cuda",
        "device": "Some GPU",
        "versions": {"PyTorch": "2"},
        "commit": "abc",
        "date": "2026-01-01",
        "check": None,
        "rows": list(rows),
    } | changes


def test_a_goal_is_held_against_the_fastest_peer():
    goal = record.judge(Goal(("a", "b"), 1.8, 2.5), {OURS: 5.0, "a": 20.0, "b": 10.0}, 0)
    assert (goal["value"], goal["bar_met"], goal["aim_met"]) == (2.0, True, False)


def test_a_near_miss_is_not_rounded_up():
    assert not record.judge(Goal(("a",), 1.0), {OURS: 1.00001, "a": 1.0}, 0)["bar_met"]


@pytest.mark.parametrize("us", [{OURS: 5.0, "a": 20.0}, {"a": 20.0, "b": 10.0}])
def test_a_goal_with_a_missing_time_is_not_met(us):
    goal = record.judge(Goal(("a", "b"), 1.0), us, 0)
    assert goal["value"] is None and goal["bar_met"] is None


def test_throughput_and_unequal_work():
    assert record.judge(Goal((THROUGHPUT,), 610), {OURS: 400.0}, 240e9)["value"] == 600
    assert record.judge(Goal(("a",), work=0.25), {OURS: 10.0, "a": 20.0}, 0)["value"] == 0.5


def test_a_group_needs_all_its_shapes():
    rows = [row(str(t), peer=t, group=record.DECODE.name) for t in (5.0, 20.0, 11.0, 13.31)]
    (group,) = record.summarize(rows)
    assert (group["value"], group["bar_met"], group["aim_met"]) == (1.1, True, False)
    for short in (rows[:3], [*rows[:3], row("x", ours=None, group=record.DECODE.name)]):
        (group,) = record.summarize(short)
        assert (group["measured"], group["value"], group["bar_met"]) == (3, None, None)


def test_new_rows_replace_every_form_of_their_shape():
    check = {"verdict": "passed"}
    older = results(row("x", form="1"), row("x", form="2"), row("y"), check=check)
    failure = {"suite": "attention-decode", "shape": "x", "failed": {OURS: "why"}}
    merged = record.merge(older, results(failure, row("x", suite="bsr")))
    assert merged["rows"] == [failure, row("y"), row("x", suite="bsr")]
    assert merged["check"] == check


def test_a_saved_record_has_a_line_for_each_row(tmp_path):
    rows = [row("x"), row("y")]
    path = record.save(results(*rows), tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "some-gpu.json"]
    assert record.load(path)["rows"] == rows
    assert all(json.dumps(one) in path.read_text() for one in rows)


@pytest.mark.parametrize("change", [{}, {"commit": "def"}, {"device": "Another GPU"}])
def test_merge_needs_one_device_and_commit(script, tmp_path, change):
    first = record.save(results(row("x")), tmp_path / "1")
    second = record.save(results(row("y"), **change), tmp_path / "2")
    done = script("bench/peers.py", "--merge", first, second, "--output", tmp_path / "both")
    if change:
        assert done.returncode == 1 and f"{next(iter(change))} is " in done.stderr
        assert not (tmp_path / "both").exists()
    else:
        assert record.load(tmp_path / "both/some-gpu.json")["rows"] == [row("x"), row("y")]


@pytest.mark.parametrize("kept", ["same commit", "another commit", "damaged"])
def test_merge_loses_no_record_unasked(script, tmp_path, kept):
    commit = "abc" if kept == "same commit" else "def"
    path = record.save(results(row("old"), commit=commit), tmp_path / "out")
    if kept == "damaged":
        path.write_text(path.read_text()[:-9])
    before = path.read_text()
    flags = ["--merge", record.save(results(row("new")), tmp_path), "--output", path.parent]
    done = script("bench/peers.py", *flags)
    if kept == "same commit":
        assert record.load(path)["rows"] == [row("old"), row("new")]
        return
    assert done.returncode == 1 and "--replace" in done.stderr and path.read_text() == before
    assert script("bench/peers.py", *flags, "--replace").returncode == 0
    assert record.load(path)["rows"] == [row("new")]


@pytest.mark.parametrize(
    ("value", "targets", "text"),
    [(2.397, [2.4], "2.397x"), (0.9995, [], "0.9995x"), (2.404, [2.4, 3], "2.40x")],
)
def test_a_miss_is_not_printed_as_its_target(value, targets, text):
    assert record.ratio_text(value, *targets) == text


def test_missed_bars_are_listed():
    text = races.misses([row("fast"), row("slow", peer=14.0)])
    assert text.startswith("1 of 2 bars are met.") and "fast" not in text
    assert "| slow | 1.40x cuDNN (bar 1.5 missed, aim 3 missed) |" in text


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in report.PAGES:
        (tmp_path / name).write_text(f"before\n{report.BEGIN}\nold\n{report.END}\nafter\n")
    baseline = row("own baseline")
    baseline["us"][f"{OURS} contiguous"] = 1.0
    rows = [
        row("block 128, 78% sparse, equal rows", suite="bsr"),
        row("slow one", peer=8.0),
        row("no peer", peer=None, failed={"cuDNN": "no | kernel"}),
        baseline,
    ]
    record.save(results(*rows), tmp_path / "bench/results")
    return tmp_path


def test_report_lists_losses_and_failures(script, checkout):
    assert script("bench/report.py", "--root", checkout).returncode == 0
    page = (checkout / "docs/performance.md").read_text()
    assert page.startswith("before\n") and page.endswith("\nafter\n") and "\nold\n" not in page
    losses, failures = page.split("### Where a peer wins")[1].split("### What did not run")
    assert losses.strip().splitlines()[2:] == [
        "| `attention-decode` | slow one | 10.0 | cuDNN | 8.00 | 0.80x |"
    ]
    assert "| no peer | cuDNN | no \\| kernel |" in failures
    assert "2.00x cuDNN (bar 1.5 met, aim 3 missed)" in page
    assert "78% sparse | 10.0 |  | 2.00x cuDNN |" in (checkout / "README.md").read_text()


def test_check_finds_a_stale_page_and_writes_nothing(script, checkout):
    done = script("bench/report.py", "--root", checkout, "--check")
    assert done.returncode == 1 and "README.md and docs/performance.md" in done.stderr
    assert "\nold\n" in (checkout / "README.md").read_text()
    script("bench/report.py", "--root", checkout)
    assert script("bench/report.py", "--root", checkout, "--check").returncode == 0


def test_the_chart_follows_the_record(script, checkout):
    script("bench/report.py", "--root", checkout)
    picture = checkout / report.CHART
    assert f"]({report.CHART})" in (checkout / "README.md").read_text()
    picture.write_text(picture.read_text().replace("2.00x cuDNN", "3.00x cuDNN"))
    done = script("bench/report.py", "--root", checkout, "--check")
    assert done.returncode == 1 and done.stderr.startswith(f"{report.CHART}: not as")
    (checkout / "bench/results/some-gpu.json").unlink()
    script("bench/report.py", "--root", checkout)
    assert not picture.exists() and report.CHART not in (checkout / "README.md").read_text()


def test_bars_are_to_scale_and_a_loss_stands_out():
    bars = [chart.Bar("a < b", 2.0, "&"), chart.Bar("c", 0.5, "")]
    picture = ElementTree.fromstring(chart.draw("title", bars))
    _, win, loss = picture.findall("{*}rect")
    assert (win.get("class"), loss.get("class")) == ("faster", "slower")
    unit = float(picture.find("{*}line").get("x1")) - float(win.get("x"))
    lengths = [float(bar.get("width")) / unit for bar in (win, loss)]
    assert lengths == pytest.approx([2.0, 0.5], rel=0.01)


def test_a_page_without_markers_is_refused(script, checkout):
    (checkout / "README.md").write_text("nothing\n")
    done = script("bench/report.py", "--root", checkout)
    assert done.returncode == 1 and "README.md: it has 0 of" in done.stderr
