"""Rendering the records of `tilefish tune`, `profile` and the ladder, on made-up figures."""

import json

import pytest
from render import tools

COMMON = {"device_name": "Some GPU", "version": "0.1.0", "operator": "bsr", "flags": "bsr --m 8"}


def render(path, *rows):
    path.write_text("".join(json.dumps(COMMON | row) + "\n" for row in rows))
    return "\n".join(tools.tool_sections(path))


def tuned(file, untuned_us):
    return {"file": file, "default": {"us": untuned_us}, "best": {"us": 100}}


def test_each_list_has_its_own_gains(tmp_path):
    rows = tuned("a/one.txt", 108), tuned("a/one.txt", 100), tuned("a/two.txt", 107)
    assert render(tmp_path / "gpu-tuning.jsonl", *rows).splitlines()[-2:] == [
        "| `one.txt` | 2 | 4.0% | 8.0% |",
        "| `two.txt` | 1 | 7.0% | 7.0% |",
    ]


def test_a_profile_shows_its_longest_kernel(tmp_path):
    short = {"duration_us": 9, "tensor_pct": 1, "l2_pct": 1, "dram_pct": 1}
    long = {"duration_us": 300, "tensor_pct": 88.7, "l2_pct": None, "dram_pct": 10}
    text = render(tmp_path / "gpu-profile.jsonl", {"kernels": [short, long]})
    assert text.endswith("| `bsr --m 8` | 300 | 89% |  | 10% |")


def test_the_ladder_has_a_column_for_each_step(tmp_path):
    shape = {"heads": 8, "seq": 512, "dim": 64}
    steps = shape | {"rung": "Slow", "us": 120.4}, shape | {"rung": "Fast", "us": 5}
    header, _, line = render(tmp_path / "gpu-ladder.jsonl", *steps).splitlines()[-3:]
    assert header.endswith("| Slow | Fast |") and line == "| 8 x 512 x 64 | 120 | 5.00 |"


def test_a_failed_stress_part_is_named(tmp_path):
    when = {"commit": "abc", "date": "2026"}
    parts = {"a": when | {"result": "passed"}, "b": when | {"result": "failed"}}
    (path := tmp_path / "gpu-stress.json").write_text(json.dumps({"device": "G", "parts": parts}))
    assert "`a` passed at `abc` (2026); `b` failed at" in "".join(tools.stress_sections(path))


def test_a_record_is_of_one_gpu(tmp_path):
    with pytest.raises(ValueError, match="one GPU"):
        render(tmp_path / "gpu-tuning.jsonl", tuned("", 1), {"device_name": "Another"})
