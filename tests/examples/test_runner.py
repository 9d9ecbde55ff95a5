"""bench/peers.py as a user runs it, on a suite whose contenders misbehave."""

import os
import subprocess
import sys

import pytest
from harness import record
from harness.record import OURS

SUITE = """
import os, time
from functools import partial
import torch, tilefish
from harness.problem import Check, Problem, Row

def problem(peers, device):
    q = torch.ones(1, 1, 1, 64, dtype=torch.float16)
    ours = lambda variant: lambda _: tilefish.attention(q, q, q, variant=variant)
    peers = peers | {"steady": lambda: lambda _: q}
    return Problem({"tilefish": ours}, peers, Check(lambda out: float((out - q).norm()), 0), 1, 1)

def hang(variant):
    time.sleep(600)

def slow_reference(device):
    made = problem({}, device)
    made.own_checks = {"tilefish": Check(lambda out: time.sleep(4) or 0, 0)}
    return made

def rows(options):
    for name in ("a", "b", "c"):
        yield Row(f"fine {name}", ("fine",), partial(problem, {}))
    yield Row("no inputs", (), lambda device: 1 / 0)
    yield Row("dies", (), partial(problem, {"mortal": lambda: os._exit(7)}))
    yield Row("hangs", (), lambda device: Problem({"tilefish": hang}, {}, None, 1, 1))
    yield Row("slow reference", (), slow_reference)
    yield Row("last", (), partial(problem, {}))
"""
PROGRAM = """
import sys
sys.path.insert(0, {bench!r})
import peers, suites
suites.SUITES["cpu"] = suites.Suite("faulty:rows", "")
sys.exit(peers.main())
"""


@pytest.fixture
def peers(root, tmp_path):
    (tmp_path / "faulty.py").write_text(SUITE)
    (tmp_path / "program.py").write_text(PROGRAM.format(bench=str(root / "bench")))

    def run(*flags):
        flags = ["--suite", "cpu", "--rounds", "1", "--output", tmp_path, *flags]
        command = [sys.executable, tmp_path / "program.py", *flags]
        environment = os.environ | {"TILEFISH_COMMIT": "abc"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        return done, record.load(tmp_path / "cpu.json")["suites"]["cpu"]

    return run


def test_a_run_outlives_an_error_a_crash_and_a_hang(peers):
    done, run = peers("--timeout", "3", "--match", "^(?!fine)")
    assert done.returncode == 1, done.stdout + done.stderr
    assert [row.get("failed") for row in run["rows"]] == [
        {OURS: "failed: no inputs (failed: division by zero)"},
        {"mortal": "crashed: the process ended with status 7"},
        {OURS: "crashed: it took over 3 s"},
        None,
        None,
    ]
    assert run["rows"][1]["us"].keys() == run["rows"][3]["us"].keys() == {OURS, "steady"}


def test_a_run_that_stops_keeps_its_rows_and_the_cause(peers):
    done, run = peers("--restarts", "0", "--match", "fine a|dies|last")
    assert done.returncode == 1 and "no restarts are left" in done.stderr
    fine, dies = run["rows"]
    assert fine["us"][OURS]
    assert dies["failed"] == {"mortal": "crashed: the process ended with status 7"}


def test_runs_add_up_and_a_quick_one_writes_nothing(peers):
    peers("--match", "fine a")
    done, run = peers("--match", "fine b")
    assert done.returncode == 0 and "tilefish:" not in done.stderr, done.stderr
    assert run["commit"] == "abc" and [row["name"] for row in run["rows"]] == ["fine a", "fine b"]
    assert all(row["variants"][OURS].startswith("cpu_") for row in run["rows"])

    done, after = peers("--match", "fine", "--variant", "cpu_generic")
    assert done.returncode == 0 and after == run
    assert "cpu: fine [2 of 3]: " in done.stdout and "cpu: fine (#1) [2 of 3]: " in done.stdout

    done, after = peers("--match", "fine c", "--commit", "def")
    assert done.returncode == 1 and "commit is 'def'; expected 'abc'" in done.stderr
    assert after == run
    done, after = peers("--match", "fine c", "--commit", "def", "--replace")
    assert [row["name"] for row in after["rows"]] == ["fine c"]
