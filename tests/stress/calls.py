"""What the parts that need PyTorch share: their calls, each on every variant, and their tally."""

import sys
import time
from collections import Counter
from contextlib import contextmanager
from itertools import cycle
from unittest.mock import patch

import torch
import works
from works import E4M3, OPERATOR_OF

import reference as ref
import tilefish

DEVICE = sys.argv[1]
ON_GPU = DEVICE == "cuda"
PATIENCE = 10  # seconds

# Small calls, among which every variant finds one. Some are deep enough to be split.
SMALL = [
    *((works.attention, 2, 100, 600, 2, 1, dim) for dim in (64, 128, (192, 128), 192, 256)),
    *((works.attention, 4, 2, 1000, 4, 1, dim, True) for dim in (64, 128, 256)),
    *((works.ragged, 7, 200, 300, 3, dim) for dim in (64, 128, 256)),
    *((works.ragged, 7, 200, 60, 16, dim) for dim in (128, 512, 576)),
    *((works.ragged, 7, 200, 60, 16, dim, "kv") for dim in (64, 128, 256, 512, 576)),
    *((works.ragged, 7, 200, 300, 3, dim, "qkv") for dim in (64, 128, 256)),
    (works.key_blocks, 200, 600, 64, 64),
    (works.key_blocks, 300, 900, 128, 128),
    (works.masked, 100, 768, 128),
    *((works.gemm, 40, 520, 2048, kind, True) for kind in ("plain", "prepack 1", "nvfp4")),
    *((works.gemm, 40, 520, 2048, kind) for kind in ("mxfp4", "int4-32-zeros")),
    *((works.gemm, 40, 520, 2048, kind, False, "fp8") for kind in ("nvfp4", "mxfp4")),
    *((works.grouped, 300, 264, 512, 6, kind) for kind in ("plain", "prepack 1", "int4-row-zeros")),
    (works.grouped, 300, 264, 512, 6, "nvfp4", "fp8"),
    (works.moe, 8, 512, 256, 12, "int4"),
    (works.moe, 600, 256, 128, 12, "nvfp4"),  # so many slots are sorted in a launch of their own
    (works.moe, 100, 512, 256, 12, "mxfp4", "fp8"),
    (works.bsr, 512, 520, 1024, 64, 6),
    (works.bsr_product, 512, 512, 512, 64, 4),
    (works.norm, 40, 4104),
    (works.append, 300, 280),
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


def wait_until(condition, failure):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{failure} within {PATIENCE} s")


def head_start(milliseconds=2):
    """Holds the stream for about so long, so that the calls behind it run back to back."""
    if ON_GPU:
        torch.cuda._sleep(milliseconds * 2_000_000)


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
    return tilefish.variants(OPERATOR_OF[problem[0]], DEVICE) if problem[0] in OPERATOR_OF else []


def queues(problem):
    """These calls are too small for the planner to draw their tiles from a queue unasked."""
    return ["queue=2"] if problem[0] in (works.grouped, works.moe, works.bsr) else []


def on_every_variant(tally, problems, choices=queues, complete=True):
    """If the problems are `complete`, a variant fails that serves none. None has a 4-bit a."""
    served = {}
    for problem in problems:
        yield build(problem, None)
        for variant in variants_of(problem) if ON_GPU else []:
            built, key = build(problem, variant), f"{OPERATOR_OF[problem[0]]} {variant}"
            served[key] = served.get(key) or built is not None
            if built:
                yield built
                yield from filter(
                    None, (build(problem, f"{variant},{c}") for c in choices(problem))
                )
    tally.counts["named variants"] = sum(served.values())
    if declined := [key for key, ran in served.items() if not ran]:
        tally.counts["that serve none of the problems"] = len(declined)
        print("Declined by:", *declined, sep="\n    ")
    if complete:
        tally.notes += [f"{key} never ran" for key in declined if not key.endswith("_fp4")]


def garbage():
    """Fills each workspace before its call. The fill is a kernel, so chains must do without."""
    fills, allocate = cycle((0xFF, 0x7F, 0x01)), tilefish._torch.workspace
    return patch("tilefish._torch.workspace", lambda *a: allocate(*a).fill_(next(fills)))


def layers(count):
    """A function that passes each operator's result to the next: as activations, keys, weights and
    sparse values in turn. It calls `pause` after each, and returns two outputs of every layer."""
    dtype, side = torch.bfloat16, 256
    start, v = ref.randn(DEVICE, dtype, 2, 1, side, 2, side // 2)
    caches = torch.zeros(2, *v.shape, device=DEVICE).to(E4M3)
    slots, ones = torch.randperm(side, device=DEVICE)[None], torch.ones(side, device=DEVICE)
    gate, up = (works.weights(DEVICE, side, side).prepack() for _ in range(2))
    experts = [works.stored(DEVICE, "mxfp4", 4, side, side)[1] for _ in range(3)]
    routing = torch.randint(5, (side, 2), device=DEVICE), torch.ones(side, 2, device=DEVICE)
    sparse = tilefish.BlockSparse(torch.ones(side, side), 64, dtype=dtype, device=DEVICE)

    def run(pause):
        def then(result):
            pause()
            return result

        q, k, x, outs = start, start, None, []
        for _, format in zip(range(count), cycle(("nvfp4", "mxfp4", "int4"))):
            fresh = then(tilefish.attention(q, k, v, causal=True, return_lse=True))
            q = then(tilefish.kv_append(k, fresh[0], *caches, slots, q=q))
            cached = then(tilefish.attention(q, *caches, return_lse=True))
            merged = then(tilefish.merge_attention(*zip(fresh, cached, strict=True)))[0]
            x = then(tilefish.add_rms_norm(merged.view(side, side), x, ones, 1e-5))[0]
            hidden = then(tilefish.nvfp4_dual_gemm(x, gate, up))
            outs.append(then(tilefish.moe(hidden, *routing, *experts, precision="fp8")))
            weights = then(then(tilefish.quantize(hidden, format)).prepack())
            dense = then(weights.dequantize(dtype))
            rows, _, scale = then(tilefish.add_rms_norm(dense, x, ones, 1e-5, out_dtype=E4M3))
            values = then(tilefish.gemm(rows, weights, a_scale=scale, precision="fp8"))
            then(sparse.update(values.view(-1, 64, 64)))
            outs.append(then(tilefish.bsr_matmul(sparse, hidden)))
            q, k = outs[-1].view_as(start), values.view_as(start)
        return torch.stack(outs)

    return run
