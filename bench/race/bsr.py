"""Block-sparse products in fp16, against dense cuBLAS and the two sparse peers.

Throughput counts only the blocks of the input, whatever a plan stores.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

import tilefish

from . import bsr_peers
from .contest import Contender, Entry, Expected, Job, Options, race, sampled_rows
from .record import OURS, THROUGHPUT, Goal, Row
from .timing import Call, copies, rotation, set_count

UNMERGED = f"{OURS} unmerged"


@dataclass(frozen=True)
class Shape:
    block: int
    sparsity: float
    rows: Literal["equal", "random", "power-law"]
    n: int = 8192
    side: int = 8192

    def __str__(self) -> str:
        width = "" if self.n == self.side else f", N {self.n}"
        return f"block {self.block}, {self.sparsity:.0%} sparse, {self.rows} rows{width}"


def pattern(shape: Shape, device: torch.device) -> Tensor:
    """Which blocks are stored. Every kind of rows has the same number of blocks in all."""
    grid = shape.side // shape.block
    per_row = round(grid * (1 - shape.sparsity))
    scores = torch.rand(grid, grid, device=device)
    if shape.rows == "equal":
        return scores.argsort(dim=1) < per_row
    if shape.rows == "power-law":
        # The row of rank r gets a share in proportion to 1 / r, until it is full.
        scores *= torch.randperm(grid, device=device)[:, None] + 1
    return (scores.flatten().argsort().argsort() < grid * per_row).view(grid, grid)


def expected_product(a: Tensor, b: Tensor) -> Expected:
    rows = sampled_rows(len(a), a.device, count=256)
    return Expected(a[rows].double() @ b.double(), rows, 0, a.dtype)


def dense_calls(a: Tensor, b: Tensor) -> list[Call]:
    return [partial(torch.mm, *operands) for operands in rotation(a, b)]


class SparseMatrix:
    """A random sparse matrix in both BSR and dense form."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        block, side = shape.block, shape.side
        stored = self.stored = pattern(shape, device)
        offsets = torch.nn.functional.pad(stored.sum(1).cumsum(0), (1, 0)).int()
        columns = stored.nonzero()[:, 1].int()
        values = torch.randn(len(columns), block, block, dtype=torch.float16, device=device)
        tiles = values.new_zeros(*stored.shape, block, block)
        tiles[stored] = values
        self.sparse = torch.sparse_bsr_tensor(offsets, columns, values, (side, side))
        self.dense = tiles.transpose(1, 2).reshape(side, side)


class Problem(SparseMatrix):
    """A sparse matrix, a dense operand, and their product."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        super().__init__(shape, device)
        values = self.sparse.values()
        self.b = torch.randn(shape.side, shape.n, dtype=torch.float16, device=device)
        self.flops = 2.0 * values.numel() * shape.n
        self.expected = expected_product(self.dense, self.b)
        self._sets = set_count(values.nbytes + self.b.nbytes, device)

    def our_calls(self, merge: bool = True) -> list[Call]:
        return [
            partial(tilefish.bsr_matmul, tilefish.BlockSparse(self.sparse, merge=merge), b)
            for b in copies(self.b, self._sets)
        ]

    def triton_calls(self, setting: bsr_peers.TritonSetting) -> list[Call]:
        return [
            partial(bsr_peers.triton_product, self.sparse.clone(), b, setting)
            for b in copies(self.b, self._sets)
        ]

    def blocked_ell_calls(self, row_major: bool) -> list[Call]:
        columns, values = bsr_peers.blocked_ell(self.sparse)
        operands = copies(self.b if row_major else self.b.T, self._sets)
        return [
            bsr_peers.BlockedEllProduct(columns, a, b if row_major else b.T)
            for a, b in zip(copies(values, self._sets), operands, strict=True)
        ]


def race_dense(shape: Shape, goals: list[Goal], options: Options) -> list[Row]:
    problem = Problem(shape, options.device)
    contenders = [
        Contender(OURS, problem.our_calls, problem.expected),
        Contender("dense cuBLAS", partial(dense_calls, problem.dense, problem.b), problem.expected),
    ]
    entries = [Entry("", problem.flops, goals)]
    if shape.block < 64:
        contenders.append(Contender(UNMERGED, partial(problem.our_calls, False), problem.expected))
        entries.append(Entry("merging off", problem.flops, [_over_dense()], UNMERGED))
    return race(options, contenders, entries)


def race_both_sparse(shape: Shape, goals: list[Goal], options: Options) -> list[Row]:
    a, b = (SparseMatrix(shape, options.device) for _ in range(2))
    products = int((a.stored.sum(0) * b.stored.sum(1)).sum())
    expected = expected_product(a.dense, b.dense)
    sets = set_count(a.sparse.values().nbytes + b.sparse.values().nbytes, options.device)

    def our_call() -> Call:
        left, right = tilefish.BlockSparse(a.sparse), tilefish.BlockSparse(b.sparse)
        left.plan_with(right)
        return partial(tilefish.bsr_matmul, left, right)

    contenders = [
        Contender(OURS, lambda: [our_call() for _ in range(sets)], expected),
        Contender("dense cuBLAS", partial(dense_calls, a.dense, b.dense), expected),
    ]
    return race(options, contenders, [Entry("", 2.0 * products * shape.block**3, goals)])


def race_sparse(shape: Shape, options: Options) -> list[Row]:
    if options.device.type == "cuda":
        kinds = tuple(dict.fromkeys((case.block, case.n) for case in CASES))
        bsr_peers.compile_triton(kinds, options.device)
    problem = Problem(shape, options.device)
    contenders = [Contender(OURS, problem.our_calls, problem.expected)]
    for setting in bsr_peers.triton_settings(shape.block, shape.n):
        calls = partial(problem.triton_calls, setting)
        contenders.append(Contender("Triton", calls, problem.expected, str(setting)))
    for order, row_major in (("row-major", True), ("column-major", False)):
        calls = partial(problem.blocked_ell_calls, row_major)
        contenders.append(Contender("Blocked-ELL", calls, problem.expected, order))
    goals = [Goal(("Triton",), 1.0), Goal(("Blocked-ELL",), 1.0)]
    return race(options, contenders, [Entry("", problem.flops, goals)])


def _over_dense(bar: float | None = None, aim: float | None = None) -> Goal:
    return Goal(("dense cuBLAS",), bar, aim)


CASES = {
    Shape(128, 0.78, "equal"): [_over_dense(3.5, 4.0), Goal((THROUGHPUT,), 610)],
    Shape(128, 0.78, "random"): [_over_dense(3.2, 3.9)],
    Shape(128, 0.78, "power-law"): [_over_dense()],
    Shape(64, 0.78, "equal"): [_over_dense(2.4, 3.0)],
    Shape(64, 0.78, "random"): [_over_dense(2.4, 3.0)],
    Shape(64, 0.78, "power-law"): [_over_dense()],
    Shape(32, 0.78, "equal"): [_over_dense(1.3, 1.9)],
    Shape(16, 0.78, "equal"): [_over_dense(0.9, 1.4)],
    Shape(128, 0.5, "equal"): [_over_dense(1.7, 1.9)],
    Shape(64, 0.95, "equal"): [_over_dense(8, 10)],
    Shape(64, 0.78, "equal", n=16): [_over_dense(2.5, 3.8)],
}


def dense_jobs() -> Iterator[Job]:
    for shape, goals in CASES.items():
        yield Job(str(shape), partial(race_dense, shape, goals))
    both = Shape(128, 0.78, "random")
    yield Job(f"BSR x BSR, both {both}", partial(race_both_sparse, both, [_over_dense(8, 13)]))


def sweep_jobs() -> Iterator[Job]:
    for block in (16, 32, 64, 128, 256):
        for sparsity in (0.25, 0.5, 0.7, 0.9):
            shape = Shape(block, sparsity, "random")
            yield Job(str(shape), partial(race_dense, shape, [_over_dense()]))


def peer_jobs() -> Iterator[Job]:
    return (Job(str(shape), partial(race_sparse, shape)) for shape in CASES)
