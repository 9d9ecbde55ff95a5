"""Rendering the records of `tilefish tune`, `profile` and the ladder, on made-up figures."""

import json

import pytest
from render import tools

COMMON = {"device_name": "Some GPU", "version": "0.1.0", "operator": "bsr", "flags": "bsr --m 8"}


def render(path, *rows):
    path.write_text("".join(json.dumps(COMMON | row) + "\n" for row in rows))
    return "\n".join(tools.tool_sections(path))


def tuned(file, untuned_us):
    search = {"search": "exhaustive", "tried": 9, "wrong": 0, "budget_s": 2}
    best = {"variant": "fast", "us": 100}
    return search | {"file": file, "default": {"us": untuned_us}, "best": best}


def test_each_list_has_its_own_bar(tmp_path):
    rows = tuned("a/benchmark.txt", 107), tuned("a/benchmark.txt", 100), tuned("a/random.txt", 107)
    text = render(tmp_path / "gpu-tuning.jsonl", *rows)
    assert "within 5% of tuned on 1 of 2 shapes (bar missed); the widest gap is 7.0%" in text
    assert "within 10% of tuned on 1 of 1 shapes (bar met)" in text


@pytest.mark.parametrize(("tensor", "verdict"), [(50.1, "met"), (50, "missed"), (None, "missed")])
def test_the_longest_kernel_meets_the_tensor_bar(tmp_path, tensor, verdict):
    short = dict.fromkeys(tools.PROFILE_LABELS, 99) | {"name": "short"}
    long = short | {"name": "long", "duration_us": 300, "tensor_pct": tensor}
    times = {"variant": "v", "bench_us": 400, "profiler_us": 399, "agree": True}
    text = render(tmp_path / "gpu-profile.jsonl", times | {"kernels": [short, long]})
    assert f"(bar 50% {verdict})" in text and "| Duration (us) | 99 | 300 |" in text


def test_the_ladder_has_a_line_for_each_rung(tmp_path):
    shape = {"heads": 8, "seq": 512, "dim": 64, "error": 2.5e-4}
    slow = shape | {"rung": "Slow", "us": 120.4, "intermediate_bytes": 4194304, "variant": ""}
    fast = shape | {"rung": "Fast", "us": 5, "intermediate_bytes": 0, "variant": "v"}
    assert render(tmp_path / "gpu-ladder.jsonl", slow, fast).splitlines()[-2:] == [
        "| 8 x 512 x 64 | Slow | 120 | 4,194,304 | 2.5e-04 |  |",
        "| 8 x 512 x 64 | Fast | 5.00 | 0 | 2.5e-04 | `v` |",
    ]


def test_a_record_is_of_one_gpu(tmp_path):
    with pytest.raises(ValueError, match="one GPU"):
        render(tmp_path / "gpu-tuning.jsonl", tuned("", 1), {"device_name": "Another"})
