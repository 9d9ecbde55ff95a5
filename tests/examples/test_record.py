"""Comparing, merging and rendering records, on made-up times."""

import json
from xml.etree import ElementTree

import pytest
import report
from harness import ratios, record
from harness.record import OURS
from render import chart
from render.readme import CHART

H100 = "NVIDIA H100 80GB HBM3"


def row(name, ours=10.0, peer=20.0, **more):
    us = {who: time for who, time in ((OURS, ours), ("cuDNN", peer)) if time}
    return {"name": name, "us": us} | more


def results(*rows, suite="attention", device="Some GPU", **changes):
    run = {"commit": "abc", "date": "2026-01-01", "versions": {"nvcc": "13.0"}, "check": None}
    run |= {"kernels": {"attention_a": "1"}, "rows": list(rows)} | changes
    return record.new("cuda", device) | {"suites": {suite: run}}


def test_the_best_peer_is_as_precise_as_ours():
    times = {OURS: 4.0, f"{OURS}/other": 1.0, "A/slow": 9.0, "A/fast": 6.0, "B": 7.0, "C FP8": 3.0}
    assert ratios.best_peer({"us": times}) == ("A", 6.0)
    assert ratios.best_peer({"us": times}, f"{OURS}/FP8") == ("C FP8", 3.0)
    assert ratios.best_peer({"us": times}, among="B") == ("B", 7.0)


def test_a_mean_says_how_many_rows_it_covers():
    work = {"groups": ["g"], "bytes": 3.1e6, "flop": 4 * 940e6}
    rows = [row("a", peer=5.0, **work), row("b", peer=80.0, fp8=True, **work)]
    rows.append(row("c", ours=None, failed={OURS: "refused: no"}, **work))
    ((title, count, found),) = ratios.groups(rows, H100)
    assert (title, count, found.lowest) == ("g", "2 of 3", 0.5)
    assert found.speed == found.by_peer["cuDNN"] == pytest.approx(2)
    assert found.share_of_limit == pytest.approx((0.4 * 0.2) ** 0.5)
    assert ratios.summary(rows, "Another GPU").share_of_limit is None


@pytest.mark.parametrize(
    ("speed", "text"), [(0.997, "0.997x"), (0.9996, "0.9996x"), (2.4, "2.40x")]
)
def test_a_loss_is_not_rounded_up(speed, text):
    assert ratios.times(speed) == text


def test_a_saved_record_has_a_line_for_each_row(tmp_path):
    saved = results(row("x"), row("y"))
    path = record.save(saved, tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "some-gpu.json"] and record.load(path) == saved
    assert f" {json.dumps(row('x'))},\n" in path.read_text()


def test_the_released_format_opens_and_a_later_one_is_refused(tmp_path):
    times = {"us": {OURS: 1.0, "flash": 2.0}, "tflops": 3.0}
    old = {"backend": "cuda", "device": "GPU", "versions": {}, "commit": "abc", "date": "2026"}
    old |= {"check": {"verdict": "passed"}, "groups": []}
    old["rows"] = [{"suite": "eager", "shape": "s", "form": "f"} | times]
    path = tmp_path / "gpu.json"
    path.write_text(json.dumps(old))
    run = record.load(path)["suites"]["eager"]
    assert (run["commit"], run["check"], run["rows"]) == (
        "abc",
        "passed",
        [{"name": "s; f"} | times],
    )
    path.write_text(json.dumps({"format": 3}))
    with pytest.raises(ValueError, match="format is 3"):
        record.load(path)


def test_merged_rows_add_up_and_the_later_wins(script, tmp_path):
    first = record.save(results(row("x"), row("y"), check="passed"), tmp_path / "1")
    second = record.save(results(row("x", ours=1.0)), tmp_path / "2")
    assert script("bench/peers.py", "--merge", first, second, "--output", tmp_path).returncode == 0
    merged = results(row("x", ours=1.0), row("y"), check="passed")
    assert record.load(tmp_path / "some-gpu.json") == merged


@pytest.mark.parametrize("change", [{"commit": "def"}, {"versions": {}}, {"kernels": {}}])
def test_a_suite_is_renewed_alone_and_only_when_asked(script, tmp_path, change):
    kept = results(row("old"))
    kept["suites"] |= results(row("other"), suite="bsr")["suites"]
    path, fresh = record.save(kept, tmp_path / "out"), results(row("new"), **change)
    flags = ["--merge", record.save(fresh, tmp_path), "--output", path.parent]
    done = script("bench/peers.py", *flags)
    assert done.returncode == 1 and next(iter(change)) in done.stderr and "--replace" in done.stderr
    assert record.load(path) == kept
    assert script("bench/peers.py", *flags, "--replace").returncode == 0
    assert record.load(path)["suites"] == kept["suites"] | fresh["suites"]


def test_a_damaged_record_is_not_overwritten_unasked(script, tmp_path):
    path = record.save(results(row("old")), tmp_path / "out")
    path.write_text(damaged := path.read_text()[:-9])
    fresh = record.save(results(row("new")), tmp_path)
    done = script("bench/peers.py", "--merge", fresh, "--output", path.parent)
    assert done.returncode == 1 and path.read_text() == damaged


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/performance.md"):
        (tmp_path / name).write_text(f"before\n{report.BEGIN}\nold\n{report.END}\nafter\n")
    both = row("layer M=2", peer=9.0)
    both["us"]["A FP8"] = 5.0
    rows = [
        row("fast", groups=["serving"]),
        row("layer M=1", peer=8.0),
        both,
        row("new", ours=None, failed={OURS: "refused: no", "B/x": "skipped: absent"}),
    ]
    record.save(results(*rows), tmp_path / "bench/results")
    return tmp_path


def test_report_lists_losses_and_gaps(script, checkout):
    assert script("bench/report.py", "--root", checkout).returncode == 0
    page = (checkout / "docs/performance.md").read_text()
    assert page.startswith("before\n") and page.endswith("\nafter\n") and "\nold\n" not in page
    assert [line for line in page.splitlines() if line.startswith("- ")] == [
        "- `attention`, to **cuDNN**: layer M=1 (0.80x), 2 (0.90x).",
        "- `attention`, to **A FP8**: layer M=2 (0.50x).",
        "- `attention`, Tilefish, refused: new.",
        "- `attention`, B, skipped: 1 rows.",
    ]
    assert "| `attention` | Some GPU | `abc`, 2026-01-01 | not run | nvcc 13.0 |" in page
    assert "serving steps | 1 | 2.00x |  | cuDNN |" in (checkout / "README.md").read_text()


def test_report_shows_each_precision_against_its_own_peers(script, checkout):
    us = {OURS: 8.0, f"{OURS} x FP8": 4.0, "cuBLAS bf16": 6.0, "Humming": 12.0, "Marlin": 16.0}
    us |= {"Humming MXFP4 x FP8": 7.0, "cuBLASLt FP8": 5.0}
    rows = {"name": "8b-gateup M=8192", "groups": ["all", "512 tokens and up"], "us": us}
    record.save(results(rows, suite="linear"), checkout / "bench/results")
    assert script("bench/report.py", "--root", checkout).returncode == 0
    page = (checkout / "docs/performance.md").read_text()
    for line in (
        "all | 1 | Humming | 1.50x",
        "512 tokens and up | 1 | cuBLAS bf16 | 0.75x",
        "all (x FP8) | 1 | Tilefish, exact | 2.00x",
        "512 tokens and up (x FP8) | 1 | cuBLASLt FP8 | 1.25x",
        "8b-gateup M=8192 (x FP8) | 4.00 | 5.00 (cuBLASLt FP8) | 1.25x",
    ):
        assert f"| `linear`: {line} |" in page
    assert "in FP8 precision | 1 | 1.25x |" in (checkout / "README.md").read_text()


def test_an_engine_is_set_against_the_faster_stock_one(script, checkout):
    def engine(decode, whole):
        case = {"decode_tokens_per_s": decode, "prefill_tokens_per_s": 10, "whole_s": whole}
        return {"cases": {"chat": case}, "options": {}, "device": "Some GPU", "versions": {}}

    engines = {"stock": engine(100, 3), "marlin": engine(120, 4), "tilefish8": engine(150, 2)}
    race = {"format": 1, "model": "qwen3-30b-a3b", "commit": "abc", "defaults": False}
    race["engines"] = {f"nvfp4-{kernels}": result for kernels, result in engines.items()}
    (checkout / "bench/results/engine").mkdir()
    (path := checkout / "bench/results/engine/qwen.json").write_text(json.dumps(race))
    (page := checkout / "docs/vllm.md").write_text(f"{report.BEGIN}\n{report.END}\n")
    assert script("bench/report.py", "--root", checkout).returncode == 0
    assert "x FP8 | 150 (1.25x) | 10 (1.00x) | 2.00 s (1.50x) |" in page.read_text()
    assert "| 1 | 1.50x |  | vLLM's own NVFP4 |" in (checkout / "README.md").read_text()

    race["engines"]["nvfp4-stock"] = {"error": "out of memory"}
    path.write_text(json.dumps(race))
    done = script("bench/report.py", "--root", checkout)
    assert done.returncode == 1 and "qwen.json: the engine nvfp4-stock failed" in done.stderr


def test_only_a_suites_own_kernels_make_it_stale():
    def notices(**built):
        return list(report.notices([results(row("x"))], built))

    assert notices(attention_a="1", nvfp4_b="2") == []
    assert notices(attention_a="2") == [
        "attention on Some GPU is stale: 1 changed kernels, such as attention_a"
    ]


def test_a_notice_is_no_failure(script, checkout):
    done = script("bench/report.py", "--root", checkout, "--library", checkout / "README.md")
    assert done.returncode == 0 and "Notice: the library has no GPU kernels" in done.stdout


def test_check_finds_a_stale_page_and_writes_nothing(script, checkout):
    done = script("bench/report.py", "--root", checkout, "--check")
    assert done.returncode == 1 and "README.md and docs/performance.md" in done.stderr
    assert "\nold\n" in (checkout / "README.md").read_text()
    script("bench/report.py", "--root", checkout)
    assert script("bench/report.py", "--root", checkout, "--check").returncode == 0


def test_the_chart_follows_the_record(script, checkout):
    script("bench/report.py", "--root", checkout)
    picture = checkout / CHART
    assert f"]({CHART})" in (checkout / "README.md").read_text()
    picture.write_text(picture.read_text().replace("2.00x cuDNN", "3.00x cuDNN"))
    done = script("bench/report.py", "--root", checkout, "--check")
    assert done.returncode == 1 and done.stderr.startswith(f"{CHART}: not as")
    (checkout / "bench/results/some-gpu.json").unlink()
    script("bench/report.py", "--root", checkout)
    assert not picture.exists() and CHART not in (checkout / "README.md").read_text()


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
