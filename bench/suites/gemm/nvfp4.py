"""The dual and grouped shapes of GPU MODE's NVFP4 problems, against 16-bit weights in PyTorch."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from harness.problem import BF16, FP16, Call, Options, Problem, Row, by_row, copies, set_count
from harness.record import OURS

import tilefish

from .linear import Linear
from .weights import Weights, decode

DUAL_SHAPES = ((256, 4096, 7168), (512, 4096, 7168), (256, 3072, 4096), (512, 3072, 7168))
GROUPED_SHAPES = (
    ((80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168),
    ((40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048),
    ((192, 320), 3072, 4096),
    ((128, 384), 4096, 1536),
)
FORMS = ("bf16", "fp16", "NVFP4 activations, no prepack")


def dual(form: str, m: int, n: int, k: int, device: torch.device) -> Problem:
    linear = Linear(m, n, k, True, device, BF16 if form == "bf16" else FP16)
    peers = {"cuBLAS fp16": partial(linear.cublas, FP16)}
    if form in ("bf16", "fp16"):
        return linear.problem({OURS: linear.ours}, peers)
    a = tilefish.quantize_nvfp4(linear.x, 1.0)
    assert a.scales is not None
    linear.x = decode(a.data, a.scales)

    def as_stored(variant: str | None) -> Call:
        ws = [linear.w.parts(2) for _ in range(linear.sets)]
        return lambda i: tilefish.gemm(a, ws[i][0], b2=ws[i][1], variant=variant)

    return linear.problem({OURS: as_stored}, peers)


def grouped(counts: Sequence[int], n: int, k: int, device: torch.device) -> Problem:
    w = Weights((len(counts), n, k), device)
    x, sets = torch.randn(sum(counts), k, device=device, dtype=BF16), set_count(w.nbytes, device)
    ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device=device)
    groups = zip(x.split(list(counts)), w.values, strict=True)
    want = torch.cat([rows.float() @ matrix.float().T for rows, matrix in groups])

    def ours(variant: str | None) -> Call:
        ws = [w.nvfp4.prepack() for _ in range(sets)]
        return lambda i: tilefish.gemm(x, ws[i], ends=ends, variant=variant)

    def peer() -> Call:
        ws = copies(w.values, sets)
        return lambda i: torch._grouped_mm(x, ws[i].mT, offs=ends)

    check = by_row(want, torch.arange(len(x), device=device))
    work = 2 * x.numel() * n, w.nbytes + 2 * len(x) * (k + n)
    return Problem({OURS: ours}, {"grouped_mm bf16": peer}, check, *work, sets)


def dual_row(form: str, m: int, n: int, k: int) -> Row:
    return Row(f"M {m}, N {n}, K {k}, {form}", (form,), partial(dual, form, m, n, k))


def dual_rows(_: Options) -> Iterator[Row]:
    return (dual_row(form, *shape) for shape in DUAL_SHAPES for form in FORMS)


def grouped_rows(_: Options) -> Iterator[Row]:
    for counts, n, k in GROUPED_SHAPES:
        name = f"{len(counts)} groups, M {sum(counts)}, N {n}, K {k}"
        yield Row(name, ("bf16",), partial(grouped, counts, n, k))
