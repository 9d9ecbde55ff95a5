"""Each kind of row on small shapes. Times are never judged, only that they exist."""

import math
import pkgutil
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from harness import precompile, record, worker
from harness.problem import FP16, Options, Problem, by_row, installed
from harness.record import ALONE, OURS, TWO_GEMMS
from render.performance import SHOWN
from render.readme import HEADLINES
from suites import COMPARISONS, DRAWN, FORMER, SUITES, accuracy, cpu
from suites.attention import drawn, eager
from suites.attention import rows as attention
from suites.attention.pytorch import sdpa_contenders
from suites.attention.rows import MLA, decode, dense, mixed, server_peers
from suites.attention.step import Inputs, Step
from suites.gemm import drawn as drawn_gemms
from suites.gemm import experts, humming, linear, nvfp4
from suites.gemm.weights import Weights
from suites.layers import end_to_end, stack
from suites.sparse import peers as sparse_peers
from suites.sparse import rows as sparse

CPU = torch.device("cpu")
HEADS = {"heads": 4, "kv_heads": 2, "dim": 64}
LENGTHS = [37, 1, 300, 62]
SPARSE = sparse.Shape(16, 0.75, "power-law", 256, 512, 256)
SHARD = experts.Model(local=4, total=16, top=4, hidden=256, inner=128)
LAYERS = stack.Sizes(layers=4, hidden=256, inner=768, heads=4, kv_heads=2)
STEPS = [
    decode("pages of 1", LENGTHS, page=1, capacity=1000, **HEADS),
    decode("speculative", [40, 300], 4, **HEADS),
    decode("window and sinks", LENGTHS, window=32, **HEADS),
    mixed("mixed", LENGTHS, 50, 70, **HEADS),
    Step("packed", LENGTHS, LENGTHS, page=0, **HEADS),
    dense(2, 100, 4, 2, 64, True, "large logits", q_deviation=16),
    dense(2, 100, 4, 2, 64, True, "padded", mask="padded"),
    dense(1, 512, 2, 2, 64, False, "blocks", mask="blocks"),
]
PROBLEMS = {
    **{step.name: partial(attention.problem, step, server_peers) for step in STEPS},
    "small": partial(attention.problem, attention.small(8, 128), sdpa_contenders),
    "eager": partial(eager.problem, attention.small(2, 16, in_cache=True)),
    "linear": partial(linear.problem, 60, 512, 1024, False),
    "gated": partial(linear.problem, 5, 512, 1024, True),
    "one token": partial(experts.problem, SHARD, 1, "uniform"),
    "zipf": partial(experts.problem, SHARD, 70, "Zipf"),
    "half": partial(experts.problem, SHARD, 200, "half"),
    **{f: partial(linear.in_format, f, 5, 512, 1024, True) for f in ("MXFP4", "INT4")},
    **{f"{f} experts": partial(experts.in_format, f, SHARD, 20) for f in ("MXFP4", "INT4")},
    "odd shape": partial(linear.against_cublas, 7, 360, 320, True),
    "version 1": partial(linear.in_version_1, 7, 360, 320, True),
    "two GEMMs": partial(experts.against_its_gemms, SHARD, 37),
    "two GEMMs, one token": partial(experts.against_its_gemms, SHARD._replace(top=12), 1),
    **{form: partial(nvfp4.dual, form, 30, 512, 1024) for form in nvfp4.FORMS},
    "grouped": partial(nvfp4.grouped, (8, 40, 24), 512, 512),
    "bsr": partial(sparse.against_dense, SPARSE, sparse_peers=True),
    "bsr x bsr": partial(sparse.both_sparse, sparse.Shape(32, 0.5, "random", 512, 512, 512)),
    "FP8 decode": partial(attention.problem, decode("", [90, 33], fp8=True, **HEADS), server_peers),
    "FP8 prefill": partial(attention.problem, dense(2, 50, 4, 2, 64, True, fp8=True), server_peers),
    "MLA decode": partial(attention.problem, decode("", [90, 33], heads=16, **MLA), server_peers),
    "decode layers": partial(end_to_end.problem, LAYERS, 2, 64, False),
    "prefill layers": partial(end_to_end.problem, LAYERS, 2, 64, True),
    "attention's error": partial(accuracy.attention, 1, 64),
    **{f"error, {form}": partial(accuracy.dual, form, 16, 64, 256) for form in nvfp4.FORMS[1:]},
}


def measure(problem, device=CPU, **changes):
    # flex_attention takes a minute to compile.
    plan = {"variants": [], "quick": False, "contenders": "^(?!flex)", "rounds": 1} | changes
    if device.type == "cpu":
        plan["contenders"] += r"(?!Triton|cuBLASLt|Flash(Infer|MLA|Attention-3)|Humming|Marlin)"
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
        return worker.measure(problem, device, plan, {})


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_kind_of_row(name, device):
    device = torch.device(device)
    row = measure(problem := PROBLEMS[name](device), device)
    wanted = {OURS, TWO_GEMMS} if "GEMMs" in name else {next(iter(problem.ours))}
    wanted |= {ours for ours in problem.ours if "FP8" in ours}
    assert all(row["us"].get(ours) for ours in wanted) and not record.is_wrong(row), row
    assert not any(why.startswith("wrong") for why in row["failed"].values()), row


@pytest.mark.parametrize(
    "make",
    [
        partial(attention.problem, dense(2, 100, 4, 2, 64, True), cpu.sdpa),
        partial(attention.problem, decode("", [100] * 2, page=0, **HEADS), cpu.sdpa),
        partial(cpu.dual, 5, 64, 128),
        partial(cpu.block_sparse, sparse.Shape(32, 0.75, "equal", 64, 256, 256)),
    ],
)
def test_the_cpu_suite_has_its_peer(make):
    row = measure(make(CPU))
    assert not row["failed"] and any(name.startswith(cpu.PYTORCH) for name in row["us"])


@pytest.mark.parametrize(
    "make",
    [
        partial(attention.problem, dense(2, 100, 4, 2, 64, busy_sm=True), server_peers),
        partial(linear.beside_busy_sm, 1024),
        partial(sparse.beside_busy_sm, SPARSE),
    ],
)
def test_a_busy_row_is_also_timed_alone(make, device):
    device = torch.device(device)
    assert measure(make(device), device, quick=True)["us"].keys() == {OURS, ALONE}


@pytest.mark.parametrize(
    "step",
    [
        dense(2, 50, 4, 2, 64, True, fp8=True),
        dense(2, 50, 4, 1, 96, True, v_dim=64, latent=True),
        dense(2, 50, 4, 2, 96, True, v_dim=64),
    ],
)
def test_the_reference_of_fp8_and_mla_agrees_with_sdpa(step):
    x = Inputs(step, CPU)
    output = cpu.sdpa(x)[cpu.PYTORCH]()(0)
    assert x.check().error(output) < 1e-5 and x.check().error(output.flip(0)) > 0.5


def test_variants_run_side_by_side():
    row = measure(PROBLEMS["odd shape"](CPU), variants=["cpu_generic", "nothing"], quick=True)
    assert row["us"].keys() == {OURS, f"{OURS} #1"}
    assert row["failed"][f"{OURS} #2"].startswith("refused")


@pytest.mark.parametrize(("place", "fault"), [(3, 0.1), (1, math.nan)])
def test_wrong_broken_and_absent_contenders_get_no_time(device, place, fault):
    x = torch.ones(4, 8, dtype=FP16, device=device)
    wrong = x.clone()
    wrong[place, 7] += fault
    peers = {
        "absent": lambda: installed("no_such_peer"),
        "no library": lambda: installed("no_such_peer/ops.so"),
        "broken": lambda: 1 / 0,
        "right": lambda: lambda _: x.clone(),
    }
    check = by_row(x[:2].float(), torch.tensor([0, 3], device=device))
    row = measure(Problem({OURS: lambda _: lambda _: wrong.clone()}, peers, check, 1, 1), x.device)
    assert record.is_wrong(row) and list(row["us"]) == ["right"]
    kinds = [why.partition(":")[0] for why in row["failed"].values()]
    assert kinds == ["wrong", "skipped", "skipped", "failed"]
    assert "no_such_peer" in row["failed"]["absent"]


def test_drawn_batches_follow_the_seed_and_are_valid():
    def steps(seed):
        return [row.make.args[0] for row in drawn.rows(Options(seed))]

    assert steps(1) == steps(1) and [s.keys for s in steps(1)] != [s.keys for s in steps(2)]
    every = [step for seed in range(20) for step in steps(seed)]
    for s in every:
        assert all(0 < q <= k <= s.capacity for q, k in zip(s.queries, s.keys, strict=True))
        assert s.heads % s.kv_heads == 0 and s.nbytes() < 2 << 30
    row = measure(attention.problem(min(every, key=Step.nbytes), server_peers, CPU))
    assert OURS in row["us"]


@pytest.mark.parametrize("suite", DRAWN)
def test_two_seeds_draw_no_common_row(suite):
    def shapes(seed):
        rows = pkgutil.resolve_name(SUITES[suite].rows)(Options(seed))
        return [row.name.partition(" ")[2] for row in rows]

    assert shapes(1) == shapes(1) and not set(shapes(1)) & set(shapes(2))


def test_drawn_linears_lie_in_their_groups():
    for row in (row for seed in range(20) for row in drawn_gemms.rows(Options(seed))):
        if "linears" in row.groups:
            (m, n, k, _), (low, high) = row.make.args, re.findall(r"\d+", row.groups[1])
            assert int(low) <= m <= int(high) and n % 256 == k % 128 == 0


def test_routings_are_as_named():
    torch.manual_seed(0)
    singles = torch.cat([ids for ids, _ in experts.routings(SHARD, 1, "uniform", CPU)])
    assert sorted(singles[singles < SHARD.local].tolist()) == [0, 1, 2, 3]
    for skew, (low, high) in (("uniform", (1, 1.4)), ("Zipf", (4, 16))):
        ((ids, weights),) = experts.routings(SHARD, 2000, skew, CPU)
        counts = ids.flatten().bincount()
        assert low <= counts.max() / counts.min() < high and ids.sort().values.diff().all()
        torch.testing.assert_close(weights.sum(1), torch.ones(2000))
    assert (experts.routings(SHARD, 2000, "half", CPU)[0].ids == 0).sum() == 2000 * SHARD.top // 2


@pytest.mark.parametrize("suite", ["linear", "experts"])
def test_compiling_ahead_covers_the_gemms_that_humming_runs(suite, monkeypatch):
    monkeypatch.setattr(linear, "LINEARS", {"8b-down": (64, 128, True, (1, 600))})
    monkeypatch.setattr(experts, "MODELS", dict.fromkeys(experts.FORMATS, SHARD))
    monkeypatch.setattr(experts, "vllm_ops", lambda *_: None)
    monkeypatch.setattr(experts, "installed", lambda _: SimpleNamespace(weighted_sum=None))
    planned, plan = set(), humming.Plan("", "", '{"block_shape": [16]}')
    monkeypatch.setattr(humming.Kernel, "plan", lambda kernel: planned.add(kernel) or plan)
    monkeypatch.setattr(humming, "repacked", lambda *_: {})
    for row in pkgutil.resolve_name(SUITES[suite].rows)(Options()):
        if not {"other shapes", "beside a busy SM"} & set(row.groups):
            for name, make in row.make(CPU).peers.items():
                if name.startswith(humming.NAME):
                    make()
    jobs = precompile.jobs([SUITES[suite].rows], "")
    assert planned and planned == {job for job in jobs if isinstance(job, humming.Kernel)}


def test_each_format_is_held_against_its_own_weights():
    layer = linear.Linear(8, 64, 256, False, CPU)
    own = layer.problem({OURS: None}, dict.fromkeys(["A FP8", "A MXFP4", "A INT4"])).own_checks
    for name in ("MXFP4", "INT4"):
        output = layer.x @ layer.w.stored(name).values.T
        assert [key for key in own if own[key].error(output) < own[key].tolerance] == [f"A {name}"]
    assert own["A FP8"].tolerance > own[OURS].tolerance


@pytest.mark.parametrize("name", ["NVFP4", "MXFP4", "INT4"])
def test_the_formats_hold_one_matrix(name):
    w = Weights((2, 64, 256), CPU)
    (matrix,), values = w.parts(1, name), w.stored(name).values
    torch.testing.assert_close(values, matrix.dequantize(torch.bfloat16))
    assert w.bytes_in(name) == matrix.nbytes
    for other, most in ((values, 0.15), (w.fp8[0].float() * w.fp8[1], 0.04)):
        assert (other - w.values).norm() / w.values.norm() < most


@pytest.mark.parametrize("rows", ["equal", "random", "power-law"])
def test_sparse_forms_hold_one_matrix(rows):
    a = sparse.Matrix(sparse.Shape(16, 0.75, rows, 16, 256, 256), CPU)
    assert len(a.values) == 16 * 4 and a.sparse.to_dense().equal(a.dense)
    columns, values = sparse_peers.blocked_ell(a.sparse)
    filled = torch.zeros_like(a.dense).view(16, 16, 16, 16)
    for i, j in (columns >= 0).nonzero().tolist():
        filled[i, :, columns[i, j]] = values.view(16, 16, -1, 16)[i, :, j]
    assert filled.view(256, 256).equal(a.dense)
    with pytest.raises(ValueError, match="on the host"):
        sparse_peers.BlockedEllProduct(columns, values, a.dense)


@pytest.mark.parametrize("prefill", [False, True])
def test_wrong_attention_in_a_layer_is_caught(prefill):
    def misses_a_quarter(q, k, v):
        return end_to_end._ours(q, k[:, 16:], v[:, 16:])

    torch.manual_seed(0)
    step = end_to_end.Batch(LAYERS, 2, 64, prefill, CPU)
    want = step.reference()
    error = by_row(want, torch.arange(len(want))).error
    assert error(step.call(step.model.ours, misses_a_quarter)(0)) > 2 * end_to_end.TOLERANCE


def test_weights_take_9_32nds_of_bf16():
    model = end_to_end.Model(LAYERS, CPU)
    dense_bytes = 2 * LAYERS.layers * sum(map(math.prod, LAYERS.matrices))
    assert model.our_bytes / dense_bytes == pytest.approx(9 / 32, rel=0.01)


def test_the_pages_name_rows_that_exist():
    rows = {name: [*pkgutil.resolve_name(s.rows)(Options())] for name, s in SUITES.items()}
    assert all(len({row.name for row in own}) == len(own) for own in rows.values())
    assert set(FORMER.values()) <= SUITES.keys()
    for line in HEADLINES:
        assert any(line.rows in (row.name, *row.groups) for row in rows[line.suite]), line
    for suite, pattern in SHOWN.items():
        assert any(re.search(pattern, row.name) for row in rows[suite]), suite
    for suite, lines in COMPARISONS.items():
        assert {group for group, *_ in lines} <= {g for row in rows[suite] for g in row.groups}
