"""Each kind of race on small shapes. Times are never judged, only that they exist."""

import json
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from race import accuracy, attention, bsr, bsr_peers, cpu, nvfp4, record, runner
from race.contest import Contender, Entry, Expected, Options, race
from race.record import OURS, Goal
from render.headlines import HEADLINES

FORMS = {nvfp4.FP16: (nvfp4.CUBLAS, None), nvfp4.RAW: (nvfp4.CUBLAS, None)}
FORMS[nvfp4.BF16] = nvfp4.NEAR_FP16
CAUSAL = attention.Shape(2, 200, 200, 4, 2, 64, causal=True)
SPARSE = bsr.Shape(32, 0.75, "power-law", n=256, side=512)
RACES = {
    "small": partial(attention.race_small, attention.small_shape(8, 128), [attention.FLASH]),
    "sweep": partial(attention.race_sweep, CAUSAL),
    "decode": partial(attention.race_decode, attention.Shape(2, 1, 512, 8, 2, 64)),
    "varlen": partial(attention.race_varlen, CAUSAL, (37, 1, 300, 62), 100),
    "dual": partial(nvfp4.race_gemm, (300, 512), 1024, 2, FORMS),
    "gemv": partial(nvfp4.race_gemm, (3, 1, 512), 1024, 1, FORMS),
    "grouped": partial(nvfp4.race_grouped, (8, 40, 24), 512, 512),
    "bsr": partial(bsr.race_dense, SPARSE, [Goal(("dense cuBLAS",))]),
    "bsr-bsr": partial(bsr.race_both_sparse, SPARSE, [Goal(("dense cuBLAS",))]),
    "bsr-peers": partial(bsr.race_sparse, bsr.Shape(64, 0.75, "random", n=16, side=1024)),
}


@pytest.fixture
def options(device):
    if device == "cpu":
        yield Options(torch.device(device), rounds=1)
        return
    with torch.cuda.stream(torch.cuda.Stream()):
        yield Options(torch.device(device), rounds=1)


@pytest.mark.parametrize("name", RACES)
def test_race(name, options):
    rows = RACES[name](options)
    assert rows
    for row in rows:
        assert not record.is_wrong(row), row
        assert row["us"][OURS] > 0 and row["error_over_tolerance"] <= 1
        rivals = {peer for goal in row["goals"] for peer in goal["against"]}
        assert rivals | {OURS} == row["us"].keys() | row.get("failed", {}).keys()
        assert not any("ArithmeticError" in why for why in row.get("failed", {}).values()), row


def test_cpu_races():
    options = Options(torch.device("cpu"), rounds=1)
    rows = cpu.race_attention(CAUSAL, options) + cpu.race_dual(5, 64, 128, options)
    rows += cpu.race_bsr(bsr.Shape(32, 0.75, "equal", n=64, side=256), options)
    assert [set(row["us"]) for row in rows] == [{OURS, cpu.PYTORCH}] * 3


def test_accuracy(options):
    rows = accuracy.attention_trials(attention.small_shape(2, 128), 3, options)
    rows += accuracy.dual_elements((16, 64, 256), options)
    assert [(row["passed"], row["accurate"]) for row in rows] == [(3, True), *[(1024, True)] * 2]


@pytest.mark.parametrize("fault", [0.05, math.nan])
def test_wrong_or_broken_contenders_get_no_time(options, fault):
    x = torch.ones(4, 8, dtype=torch.float16, device=options.device)
    wrong = x.clone()
    wrong[3, 7] += fault
    expected = Expected(x.double(), torch.arange(4, device=x.device), 0, x.dtype)

    def unavailable():
        raise ImportError("not installed")

    contenders = [
        Contender(OURS, lambda: [wrong.clone], expected),
        Contender("absent", unavailable, expected),
        Contender("peer", lambda: [partial(torch.zeros_like, x)], expected, "wrong"),
        Contender("peer", lambda: [x.clone], expected, "right"),
        Contender("peer", unavailable, expected, "absent"),
    ]
    (row,) = race(options, contenders, [Entry("", 1, [Goal(("peer",), 1), Goal(("absent",), 1)])])
    assert record.is_wrong(row)
    assert list(row["us"]) == ["peer"] and row["settings"] == {"peer": "right"}
    assert row["failed"]["absent"] == "ImportError: not installed"
    assert [goal["bar_met"] for goal in row["goals"]] == [None, None]


@pytest.mark.parametrize("rows", ["equal", "random", "power-law"])
def test_sparse_forms_hold_one_matrix(rows):
    problem = bsr.Problem(bsr.Shape(16, 0.75, rows, n=16, side=256), torch.device("cpu"))
    assert len(problem.sparse.values()) == 16 * 4
    assert problem.sparse.to_dense().equal(problem.dense)
    columns, values = bsr_peers.blocked_ell(problem.sparse)
    dense = torch.zeros_like(problem.dense).view(16, 16, 16, 16)
    for i, j in (columns >= 0).nonzero().tolist():
        dense[i, :, columns[i, j]] = values.view(16, 16, -1, 16)[i, :, j]
    assert dense.view(256, 256).equal(problem.dense)


def test_cusparse_is_never_given_host_memory():
    problem = bsr.Problem(SPARSE, torch.device("cpu"))
    with pytest.raises(ValueError, match="on the host"):
        bsr_peers.BlockedEllProduct(*bsr_peers.blocked_ell(problem.sparse), problem.dense)


def test_suites_agree_with_the_record_and_the_report():
    assert runner.JOBS.keys() == record.SUITES.keys()
    shapes = {suite: [job.shape for job in jobs()] for suite, jobs in runner.JOBS.items()}
    assert all(len(set(names)) == len(names) for names in shapes.values())
    assert len(shapes["attention-sweep"]) == record.SWEEP.size
    for _, source in HEADLINES:
        assert source in record.GROUPS or source[1].split("; ")[0] in shapes[source[0]]


def test_separate_runs_add_up(script, tmp_path):
    for match in ("512 tokens", "M 1,"):
        flags = ["--suite", "cpu", "--rounds", 1, "--commit", "abc", "--output", tmp_path]
        done = script("bench/peers.py", *flags, "--match", match)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "tilefish:" not in done.stderr
    rows = record.load(tmp_path / "cpu.json")["rows"]
    assert len(rows) == 2 and all(row["variant"] for row in rows)

    flags += ["--match", "M 1,", "--commit", "def"]
    done = script("bench/peers.py", *flags)
    assert done.returncode == 1 and "commit is 'def'; expected 'abc'" in done.stderr
    assert record.load(tmp_path / "cpu.json")["rows"] == rows
    assert script("bench/peers.py", *flags, "--replace").returncode == 0
    assert len(record.load(tmp_path / "cpu.json")["rows"]) == 1


FAULTY_SUITE = """
import sys, time
sys.path.insert(0, {bench!r})
import peers
from race import runner
from race.contest import Job

runner.JOBS["cpu"] = lambda: [
    Job("raises", lambda _: 1 / 0),
    Job("hangs", lambda _: time.sleep(600)),
    Job("works", lambda _: [{{"us": {{"tilefish": 1.0}}}}]),
]
sys.exit(peers.main())
"""


def test_a_run_outlives_an_error_and_a_hang(root, tmp_path):
    program = tmp_path / "faulty.py"
    program.write_text(FAULTY_SUITE.format(bench=str(root / "bench")))
    flags = ["--suite", "cpu", "--timeout", "2", "--commit", "abc", "--output", tmp_path]
    assert subprocess.run([sys.executable, program, *flags], capture_output=True).returncode == 1
    rows = json.loads((tmp_path / "cpu.json").read_text())["rows"]
    assert [row.get("failed") for row in rows] == [
        {OURS: "ZeroDivisionError: division by zero"},
        {OURS: "the shape took over 2 s"},
        None,
    ]
