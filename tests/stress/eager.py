"""The stress tests that need PyTorch. Usage: eager.py DEVICE SEED REPEATS PART...

Prints one line of JSON for each part. On the CPU, the parts that need no streams run at a small
size, as a rehearsal.
"""

import json
import math
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import cycle
from threading import Barrier
from unittest.mock import patch

import torch
import works
from works import HALF, OPERATOR_OF

import reference as ref
import tilefish

DEVICE = sys.argv[1]
ON_GPU = DEVICE == "cuda"
THREADS = 8

# Small calls, among which every variant finds one. Some are deep enough to be split.
SMALL = [
    *((works.attention, 2, 100, 600, 2, 1, dim) for dim in (64, 128, 256)),
    *((works.attention, 4, 2, 1000, 4, 1, dim, True) for dim in (64, 128, 256)),
    *((works.ragged, 7, 200, 300, 3, dim) for dim in (64, 128, 256)),
    (works.ragged, 7, 200, 60, 16, 128),
    (works.key_blocks, 200, 600, 64, 64),
    (works.key_blocks, 300, 900, 128, 128),
    (works.masked, 100, 768, 128),
    *((works.gemm, 40, 520, 2048, kind, True) for kind in ("plain", "prepack 1", "nvfp4")),
    *((works.gemm, 40, 520, 2048, kind) for kind in ("mxfp4", "int4-32-zeros")),
    *((works.gemm, 40, 520, 2048, kind, False, "fp8") for kind in ("nvfp4", "mxfp4")),
    *((works.grouped, 300, 264, 512, 6, kind) for kind in ("plain", "prepack 1")),
    (works.grouped, 300, 264, 512, 6, "nvfp4", "fp8"),
    (works.moe, 8, 512, 256, 12, "int4"),
    (works.moe, 600, 256, 128, 12, "nvfp4"),  # so many slots are sorted in a launch of their own
    (works.moe, 100, 512, 256, 12, "mxfp4", "fp8"),
    (works.bsr, 512, 520, 1024, 64, 6),
    (works.bsr_product, 512, 512, 512, 64, 4),
]


class Tally:
    def __init__(self):
        self.counts, self.notes, self.extra = Counter(), [], {}

    @contextmanager
    def trying(self, name):
        """A wrong result is noted, and the part goes on. Any other error ends it."""
        try:
            yield
        except AssertionError as error:
            self.notes.append(f"{name}: {error}")
            print(self.notes[-1])
        except Exception:
            print(f"in {name}:")
            raise


def wait():
    if ON_GPU:
        torch.cuda.synchronize()


def head_start():
    """Holds the stream for some 2 ms, so that the calls behind it run back to back."""
    if ON_GPU:
        torch.cuda._sleep(4_000_000)


def assert_same_bits(outs, want):
    """`want` is repeated along the first dimension of `outs`."""
    wrong = (outs.view(torch.int16) != want.view(torch.int16)).flatten(1).any(1)
    assert not wrong.any(), f"{int(wrong.sum())} of {len(outs)} results have other bits"


def build(problem, variant):
    """The call's name, its Work and its first result, or None if the variant declines it."""
    builder, *sizes = problem
    try:
        work = builder(DEVICE, variant, *sizes)
        return f"{builder.__name__}{tuple(sizes)} on {variant or 'auto'}", work, work.result()
    except NotImplementedError:
        if variant is None:
            raise
        return None


def variants_of(problem):
    """These calls are too small for the planner to draw their tiles from a queue unasked."""
    names = tilefish.variants(OPERATOR_OF[problem[0]], DEVICE)
    if problem[0] in (works.grouped, works.moe, works.bsr):
        names += [f"{name},queue=2" for name in names if name.startswith("sm90")]
    return names


def on_every_variant(tally, problems):
    served = {}
    for problem in problems:
        for variant in [None, *variants_of(problem)] if ON_GPU else [None]:
            built = build(problem, variant)
            key = OPERATOR_OF[problem[0]], variant and variant.partition(",")[0]
            served[key] = served.get(key) or built is not None
            if built:
                yield built
    tally.counts["named variants"] = sum(ran for (_, variant), ran in served.items() if variant)
    if declined := [f"{op} {name}" for (op, name), ran in served.items() if not ran]:
        tally.counts["that serve none of the problems"] = len(declined)
        print("Declined by:", *declined, sep="\n    ")


def with_garbage(part):
    """Fills each workspace before its call. The fill is a kernel, so `chains` must do without."""
    fills, allocate = cycle((0xFF, 0x7F, 0x01)), tilefish._torch.workspace
    return patch("tilefish._torch.workspace", lambda *a: allocate(*a).fill_(next(fills)))(part)


class Neighbour:
    """Keeps two batches of products queued on a stream of its own. They take some of the SMs."""

    def __init__(self):
        self.a = ref.randn(DEVICE, HALF, 1024, 4096)
        self.out = self.a @ self.a.T
        self.stream = torch.cuda.Stream()
        self.events = [torch.cuda.Event(), torch.cuda.Event()]
        wait()
        with torch.cuda.stream(self.stream):
            self.multiply()  # cuBLAS sets a stream up on first use, which a capture forbids
            wait()
            self.graph = torch.cuda.CUDAGraph()
            self.graph.capture_begin()
            self.multiply()
            self.graph.capture_end()

    def multiply(self):
        for _ in range(100):
            torch.mm(self.a, self.a.T, out=self.out)

    def feed(self):
        for event in self.events:
            if event.query():
                with torch.cuda.stream(self.stream):
                    self.graph.replay()
                    event.record()

    def outlast(self, stream):
        while not stream.query():
            self.feed()


@with_garbage
def repeats(tally):
    neighbour = Neighbour() if ON_GPU else None
    for name, work, first in on_every_variant(tally, SMALL):
        with tally.trying(name):
            work.check(first)
            outs = work.poisoned(int(sys.argv[3]))
            for index, out in enumerate(outs):
                if neighbour and index % 16 == 0:
                    neighbour.feed()
                work.run(out)
            if neighbour:
                neighbour.outlast(torch.cuda.current_stream())
            assert_same_bits(outs, first)
            tally.counts["problems"] += 1
            tally.counts["repeats of each"] = len(outs)


def threads(tally):
    """All threads share one set of inputs and plans, and each has another of its own."""
    shared, rounds = [build(problem, None) for problem in SMALL], 25 if ON_GPU else 1
    calls = [
        [(*built, built[1].poisoned(rounds)) for built in shared + [build(p, None) for p in SMALL]]
        for _ in range(THREADS)
    ]
    barrier = Barrier(THREADS)

    def drive(own):
        with torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else nullcontext():
            barrier.wait(timeout=10)
            for index in range(rounds):
                head_start()  # lets the streams' queues fill, so that their kernels meet
                for _, work, _, outs in own:
                    work.run(outs[index])

    wait()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(drive, calls))
    wait()
    tally.counts["threads"] = THREADS
    for name, _, first, outs in (call for own in calls for call in own):
        with tally.trying(name):
            assert first.isfinite().all(), "part of the output was not written"
            assert_same_bits(outs, first)
            tally.counts["calls"] += rounds


@with_garbage
def graphs(tally):
    kinds = works.grouped, works.moe, works.ragged, works.key_blocks
    ragged = [p for p in SMALL if p[0] in kinds or (p[0] is works.attention and p[7:])]
    for name, work, out in on_every_variant(tally, ragged):
        with tally.trying(name):
            sizes, *others = (x for x in work.inputs.values() if x.tensor.dtype == torch.int32)
            replay = recorded(lambda work=work, out=out: work.run(out))
            extremes = [torch.full_like(sizes.tensor, value) for value in (0, 300)]
            for value in [sizes.draw(), *extremes, sizes.draw()]:
                sizes.tensor.copy_(value)
                for other in others:
                    other.tensor.copy_(other.draw())
                out.fill_(ref.NAN)
                replay()
                work.check(out)
                tally.counts["replays"] += 1


def recorded(function):
    """What replays `function` as a graph. The CPU has none, and calls it again."""
    return ref.captured(function)[0].replay if ON_GPU else function


class LateWriter:
    """Copies a tensor with a Tilefish kernel that lets the next kernel start at once, and writes
    late: it multiplies by an identity matrix that is followed by many stored zeros. Any type is
    read as fp16, so bytes that would be NaN, infinity or -0 are first made 0."""

    DEPTH = 4096

    def __init__(self):
        self.plans = {}

    def prepare(self, target, value):
        """The call that writes `value` to `target`."""
        words = target.view(-1).view(HALF)
        rows = math.gcd(256, len(words) // 8) if len(words) % 8 == 0 else 1
        out = words.view(rows, -1)
        source = out.new_zeros(self.DEPTH, out.shape[1])
        source[:rows] = value.view(-1).view(HALF).view_as(out).nan_to_num(0, 0, 0)
        if rows not in self.plans:
            matrix = torch.eye(rows, self.DEPTH, dtype=HALF)
            blocks = matrix.view(rows, -1, 64).transpose(0, 1).contiguous()
            indices = torch.tensor([0, len(blocks)]), torch.arange(len(blocks))
            stored = torch.sparse_bsr_tensor(*indices, blocks, matrix.shape, check_invariants=True)
            self.plans[rows] = tilefish.BlockSparse(stored, device=DEVICE)
        return lambda: tilefish.bsr_matmul(self.plans[rows], source, out=out)


def rewrite_between_calls(work, written, writer):
    """Each call must see the value just written to an input: not the last, and not the next."""
    writes = [writer.prepare(written.tensor, written.draw()) for _ in range(2)]
    wanted = work.poisoned(2)
    for write, want in zip(writes, wanted, strict=True):
        for step in write, written.written, lambda want=want: work.run(want):
            step()
            wait()
    assert wanted.isfinite().all() and not torch.equal(*wanted), "the input has no effect"
    outs = work.poisoned(8 if ON_GPU else 1, 2)
    head_start()
    for pair in outs:
        for write, out in zip(writes, pair, strict=True):
            write()
            written.written()
            work.run(out)
    assert_same_bits(outs, wanted)
    return 2 * len(outs)


def layers(count):
    """A function that passes each operator's result to the next: as activations, keys, weights and
    sparse values in turn. It calls `pause` after each, and returns two outputs of every layer."""
    dtype, side = torch.bfloat16, 256
    start, v = ref.randn(DEVICE, dtype, 2, 1, side, 2, side // 2)
    gate, up = (works.weights(DEVICE, side, side).prepack() for _ in range(2))
    experts = [works.stored(DEVICE, "mxfp4", 4, side, side)[1] for _ in range(3)]
    routing = torch.randint(5, (side, 2), device=DEVICE), torch.ones(side, 2, device=DEVICE)
    sparse = tilefish.BlockSparse(torch.ones(side, side), 64, dtype=dtype, device=DEVICE)

    def run(pause):
        def then(result):
            pause()
            return result

        q, k, outs = start, start, []
        for _ in range(count):
            x = then(tilefish.attention(q, k, v, causal=True)).view(side, side)
            hidden = then(tilefish.nvfp4_dual_gemm(x, gate, up))
            outs.append(then(tilefish.moe(hidden, *routing, *experts, precision="fp8")))
            weights = then(then(tilefish.quantize_nvfp4(hidden)).prepack())
            values = then(tilefish.nvfp4_gemm(x, weights))
            then(sparse.update(values.view(-1, 64, 64)))
            outs.append(then(tilefish.bsr_matmul(sparse, hidden)))
            q, k = outs[-1].view_as(start), values.view_as(start)
        return torch.stack(outs)

    return run


def chains(tally):
    writer = LateWriter()
    for name, work, _ in on_every_variant(tally, SMALL):
        for input_name, written in work.inputs.items():
            with tally.trying(f"{name}, rewriting {input_name}"):
                tally.counts["calls after a write"] += rewrite_between_calls(work, written, writer)
    with tally.trying("layers"):
        run = layers(12)
        want = run(wait)
        assert want.isfinite().all() and want[-1].any(), "the chain has died out"
        head_start()
        outs = torch.stack([run(lambda: None), torch.zeros_like(want)])
        replay = recorded(lambda: outs[1].copy_(run(lambda: None)))
        replay()
        assert_same_bits(outs, want)
        tally.counts["layers, eager and as a graph"] = len(want) // 2


def measure(problem):
    """Memory is all that the call holds: inputs, output, workspace and plan."""
    wait()
    before = torch.cuda.memory_allocated() if ON_GPU else 0
    _, work, out = build(problem, None)
    work.check(out)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(3):
        wait()
        started = time.perf_counter()
        work.run(out)
        wait()
        times.append(time.perf_counter() - started)
    held = torch.cuda.max_memory_allocated() - before + work.plan_bytes if ON_GPU else None
    return {"flops": work.flops, "ms": round(1e3 * min(times), 4), "bytes": held}


def scale(tally):
    unit = 16 if ON_GPU else 1
    tokens, rows = 1000 * unit if ON_GPU else 100, 256 * unit
    problems = {
        f"Causal attention, {tokens:,} tokens, 8 heads of 128":
            lambda x: (works.attention, 1, x * tokens, x * tokens, 8, 8, 128),
        f"Decode, {2 * unit} sequences of {tokens:,} keys, 32 heads over 4":
            lambda x: (works.attention, 2 * unit, 1, x * tokens, 32, 4, 128),
        f"NVFP4 dual GEMM, M {rows:,}, N {rows:,}, K {448 * unit:,}":
            lambda x: (works.gemm, x * rows, rows, 448 * unit, "nvfp4", True),
        f"{2 * unit} experts of {128 * unit:,} x {48 * unit}, {16 * unit} tokens":
            lambda x: (works.moe, 16 * x * unit, 128 * unit, 48 * unit, 2 * unit, "nvfp4"),
        f"Block-sparse, {2 * rows:,}^3, block {8 * unit}, 78% sparse":
            lambda x: (works.bsr, 2 * x * rows, 2 * rows, 2 * rows, 8 * unit, 14),
    }  # fmt: skip
    tally.extra["rows"] = []
    for name, problem in problems.items():
        with tally.trying(name):
            usual, tenfold = measure(problem(1)), measure(problem(10))
            tally.extra["rows"].append({"name": name, "usual": usual, "tenfold": tenfold})
            tally.counts["problems"] += 1


def huge_conversions(edge):
    x = ref.randn(DEVICE, HALF, edge // 1024 + 300, 1024)
    plain = tilefish.quantize_nvfp4(x, 0.003)
    back = plain.prepack().dequantize(HALF)
    heads = [t.view(1, -1, 8, 128) for t in (x, back)]
    lse = torch.zeros(1, 8, len(x), device=DEVICE)
    mean = tilefish.merge_attention(heads, [lse, lse])[0].view_as(x)
    for rows in works.windows(len(x), 64):
        small = tilefish.quantize_nvfp4(x[rows].cpu(), 0.003)
        assert torch.equal(plain.data[rows].cpu(), small.data), "the codes are not the CPU's"
        assert torch.equal(plain.scales[rows].cpu(), small.scales), "the scales are not the CPU's"
        want = ref.values_of(plain.section(rows))
        ref.assert_product(back[rows], want, want.abs())
        ref.assert_attention(mean[rows], (x[rows].double() + back[rows]) / 2)


def huge(tally):
    """In each problem, the last window that is checked lies past `edge` elements."""
    edge = 2**31 if ON_GPU else 2**20
    side = (int(edge**0.5) // 128 + 2) * 128
    problems = [
        (works.attention, 1, edge // 4096 + 300, 64, 32, 8, 128),  # q and out
        (works.attention, 65, 1, edge // 65536, 8, 8, 128),  # k and v
        (works.gemm, edge // 1024 + 300, 1024, 1024, "nvfp4"),  # a and out
        (works.gemm, edge // 1024 + 300, 1024, 1024, "mxfp4", False, "fp8"),  # and a's copy
        *((works.gemm, 16, edge // 4096 + 304, 8192, kind) for kind in ("plain", "nvfp4")),  # b
        (works.bsr, 1024, edge // 1024 + 304, 1024, 128, 2),  # b and out
        (works.bsr, (edge // 2**19 + 2) * 128, 8, 8192, 128, 32),  # the values
        (works.bsr_product, side, side, 128, 128, 1),  # out
    ]
    for problem in problems:
        portable = [name for name in reversed(variants_of(problem)) if name.startswith("sm80")]
        for candidates in [None], portable:
            if built := next(filter(None, (build(problem, name) for name in candidates)), None):
                with tally.trying(built[0]):
                    built[1].check(built[2])
                    assert built[2].isfinite().all(), "part of the output was not written"
                    tally.counts["portable calls" if candidates is portable else "calls"] += 1
            del built
    with tally.trying("conversions and merge"):
        huge_conversions(edge)
        tally.counts["conversions and merges"] = 4


def main():
    parts = {f.__name__: f for f in (repeats, threads, graphs, chains, scale, huge)}
    for part in sys.argv[4:]:
        torch.manual_seed(int(sys.argv[2]))
        tally, started = Tally(), time.monotonic()
        try:
            parts[part](tally)
            wait()
        except Exception as error:
            traceback.print_exc()
            tally.notes.append(f"{type(error).__name__}: {error}"[:300])
        verdict = {"part": part, "result": "failed" if tally.notes else "passed"}
        verdict |= {"counts": tally.counts, "seconds": round(time.monotonic() - started, 1)}
        print(json.dumps(verdict | {"notes": tally.notes[:8]} | tally.extra))


if __name__ == "__main__":
    main()
