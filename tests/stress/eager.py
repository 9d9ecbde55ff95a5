"""The stress tests that need PyTorch. Usage: eager.py DEVICE SEED REPEATS PART...

Prints one line of JSON for each part. On the CPU, the parts that need no streams run at a small
size, as a rehearsal.
"""

import json
import math
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier

import sharing
import torch
import works
from calls import (
    DEVICE,
    ON_GPU,
    SMALL,
    Tally,
    assert_same_bits,
    build,
    garbage,
    head_start,
    layers,
    on_every_variant,
    variants_of,
    wait,
)
from works import HALF

import reference as ref
import tilefish

THREADS = 8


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


@garbage()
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


def spoilt(indices):
    wild = ref.ints(DEVICE, [-1, -(2**31), 2**28, 2**31 - 1])
    others = wild[torch.randint_like(indices, len(wild))]
    return indices.where(torch.rand(indices.shape, device=DEVICE) < 0.7, others)


@garbage()
def graphs(tally):
    kinds = works.grouped, works.moe, works.ragged, works.key_blocks
    ragged = [p for p in SMALL if p[0] in kinds or (p[0] is works.attention and p[7:])]
    for name, work, out in on_every_variant(tally, ragged, complete=False):
        with tally.trying(name):
            indices = {key: x for key, x in work.inputs.items() if x.tensor.dtype == torch.int32}
            sizes = next(iter(indices.values())).tensor
            replay = recorded(lambda work=work, out=out: work.run(out))
            for change in None, 0, 300, spoilt, None:
                for key, x in indices.items():  # wild offsets would make sequences overlap
                    wild = change is spoilt and key != "offsets"
                    x.tensor.copy_(spoilt(x.draw()) if wild else x.draw())
                if change in (0, 300):
                    sizes.fill_(change)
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


def huge_on_each_variant(tally, edge):
    """Weights of `edge` bytes at few tokens, and pools with a third of their pages past twice that.

    Each kind of kernel finds these addresses in its own way.
    """
    problems = [((works.gemm, 3, edge // 4096 + 304, 8192, "nvfp4"), "narrow")]
    for page in 3, 16:
        for dim, fp8 in (128, ""), (128, "kv"), (128, "qkv"), (576, ""):
            pool = 3 * edge // (page * dim * (1 if fp8 else 2))
            problems.append(((works.ragged, 7, 40, 600 // page, page, dim, fp8, pool), f"d{dim}_"))
    for problem, kind in problems:
        for variant in [name for name in variants_of(problem) if kind in name] or [None]:
            if built := build(problem, variant):
                with tally.trying(built[0]):
                    built[1].check(built[2])
                    tally.counts["calls on named variants"] += 1
            del built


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
    huge_on_each_variant(tally, edge)
    with tally.trying("conversions and merge"):
        huge_conversions(edge)
        tally.counts["conversions and merges"] = 4


def main():
    shared = sharing.crowded, sharing.pairs, sharing.green
    parts = {f.__name__: f for f in (repeats, threads, graphs, chains, scale, huge, *shared)}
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
        if parts[part] in shared and not (ON_GPU or tally.notes):
            verdict["result"], tally.notes = "skipped", ["needs a GPU; its calls were rehearsed"]
        verdict |= {"counts": tally.counts, "seconds": round(time.monotonic() - started, 1)}
        print(json.dumps(verdict | {"notes": tally.notes[:8]} | tally.extra))


if __name__ == "__main__":
    main()
