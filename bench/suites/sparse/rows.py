"""Block-sparse products, against dense cuBLAS on the same matrix and two sparse peers."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from harness.problem import (
    BF16,
    FP16,
    Call,
    Check,
    Options,
    Peers,
    Problem,
    Row,
    by_row,
    copies,
    sample,
    set_count,
)
from harness.record import OURS
from torch import Tensor

import tilefish

from . import peers

DENSE = "dense cuBLAS"


@dataclass(frozen=True)
class Shape:
    block: int
    sparsity: float
    rows: Literal["equal", "random", "power-law"]  # how the block rows share the blocks
    n: int = 8192
    m: int = 8192
    k: int = 8192
    dtype: torch.dtype = FP16

    def __str__(self) -> str:
        size = "" if self.m == self.k == 8192 else f"{self.m} x {self.k}, "
        width = "" if self.n == self.k else f", N {self.n}"
        return f"{size}block {self.block}, {self.sparsity:.0%} sparse, {self.rows} rows{width}"


def pattern(shape: Shape, device: torch.device) -> Tensor:
    """Which blocks are stored. Every kind of rows has the same number of blocks in all."""
    height, width = shape.m // shape.block, shape.k // shape.block
    per_row = round(width * (1 - shape.sparsity))
    scores = torch.rand(height, width, device=device)
    if shape.rows == "equal":
        return scores.argsort(dim=1) < per_row
    if shape.rows == "power-law":
        # The row of rank r gets a share in proportion to 1 / r, until it is full.
        scores *= torch.randperm(height, device=device)[:, None] + 1
    return (scores.flatten().argsort().argsort() < height * per_row).view(height, width)


class Matrix:
    """A random sparse matrix in both BSR and dense form."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        block, stored = shape.block, pattern(shape, device)
        offsets = torch.nn.functional.pad(stored.sum(1).cumsum(0), (1, 0)).int()
        columns = stored.nonzero()[:, 1].int()
        values = torch.randn(len(columns), block, block, dtype=shape.dtype, device=device)
        tiles = values.new_zeros(*stored.shape, block, block)
        tiles[stored] = values
        self.stored, self.values = stored, values
        self.sparse = torch.sparse_bsr_tensor(offsets, columns, values, (shape.m, shape.k))
        self.dense = tiles.transpose(1, 2).reshape(shape.m, shape.k)


def check(a: Tensor, b: Tensor) -> Check:
    rows = sample(len(a), 256, a.device)
    return by_row(a[rows].float() @ b.float(), rows)


def dense(a: Tensor, b: Tensor, sets: int) -> Call:
    left, right = copies(a, sets), copies(b, sets)
    return lambda i: torch.mm(left[i], right[i])


class Product:
    """A sparse matrix times a dense one. Only the given blocks count as work."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.a = shape, Matrix(shape, device)
        self.b = torch.randn(shape.k, shape.n, dtype=shape.dtype, device=device)
        self.sets = set_count(self.a.values.nbytes + self.b.nbytes, device)

    def ours(self, variant: str | None, merge: bool = True) -> Call:
        plan = partial(tilefish.BlockSparse, self.a.sparse, merge=merge, variant=variant)
        plans, bs = [plan() for _ in range(self.sets)], copies(self.b, self.sets)
        return lambda i: tilefish.bsr_matmul(plans[i], bs[i], variant=variant)

    def problem(self, others: Peers, unmerged: bool = False, busy_sm: bool = False) -> Problem:
        s, values = self.shape, self.a.values
        ours = {OURS: partial(self.ours)}
        if unmerged:
            ours[f"{OURS}/merging off"] = partial(self.ours, merge=False)
        work = 2 * values.numel() * s.n, values.nbytes + 2 * s.n * (s.k + s.m)
        return Problem(ours, others, check(self.a.dense, self.b), *work, self.sets, busy_sm=busy_sm)


def against_dense(shape: Shape, device: torch.device, sparse_peers: bool = False) -> Problem:
    p = Product(shape, device)
    others = peers.contenders(p.a.sparse, p.b, p.sets) if sparse_peers else {}
    others = {DENSE: partial(dense, p.a.dense, p.b, p.sets), **others}
    return p.problem(others, unmerged=shape.block == 16)


def beside_busy_sm(shape: Shape, device: torch.device) -> Problem:
    return Product(shape, device).problem({}, busy_sm=True)


def both_sparse(shape: Shape, device: torch.device) -> Problem:
    a, b = Matrix(shape, device), Matrix(shape, device)
    nbytes = a.values.nbytes + b.values.nbytes
    sets = set_count(nbytes, device)

    def ours(variant: str | None) -> Call:
        left, right = ([tilefish.BlockSparse(x.sparse) for _ in range(sets)] for x in (a, b))
        for one, other in zip(left, right, strict=True):
            one.plan_with(other, variant=variant)
        return lambda i: tilefish.bsr_matmul(left[i], right[i], variant=variant)

    flop = 2 * int((a.stored.sum(0) * b.stored.sum(1)).sum()) * shape.block**3
    peer = {DENSE: partial(dense, a.dense, b.dense, sets)}
    return Problem({OURS: ours}, peer, check(a.dense, b.dense), flop, nbytes + a.dense.nbytes, sets)


SHAPES = (
    Shape(128, 0.78, "equal"),
    Shape(128, 0.78, "random"),
    Shape(128, 0.78, "power-law"),
    Shape(64, 0.78, "equal"),
    Shape(64, 0.78, "random"),
    Shape(64, 0.78, "power-law"),
    Shape(32, 0.78, "equal"),
    Shape(16, 0.78, "equal"),
    Shape(128, 0.5, "equal"),
    Shape(64, 0.95, "equal"),
    Shape(64, 0.78, "equal", n=16),
)


def rows(_: Options) -> Iterator[Row]:
    for shape in SHAPES:
        yield Row(str(shape), ("8192 x 8192",), partial(against_dense, shape, sparse_peers=True))
    yield Row(f"BSR x BSR, both {SHAPES[1]}", ("both sparse",), partial(both_sparse, SHAPES[1]))
    yield Row(f"busy SM, {SHAPES[0]}", ("beside a busy SM",), partial(beside_busy_sm, SHAPES[0]))
    for k in (14336, 4096):
        for n in (8, 16, 32, 64):
            shape = Shape(32, 0.75, "random", n, 4096, k, BF16)
            yield Row(str(shape), ("8 to 64 columns",), partial(against_dense, shape))


def sweep_rows(_: Options) -> Iterator[Row]:
    for block in (16, 32, 64, 128, 256):
        for sparsity in (0.25, 0.5, 0.7, 0.9):
            shape = Shape(block, sparsity, "random")
            yield Row(str(shape), (), partial(against_dense, shape))


def drawn_rows(options: Options) -> Iterator[Row]:
    draw = random.Random(options.seed)
    for group, columns in (("8 to 64 columns", (8, 65, 8)), ("many columns", (512, 8193, 128))):
        for _ in range(4):
            block, sparsity = draw.choice((32, 64, 128)), draw.uniform(0.6, 0.9)
            m, k = (draw.randrange(3072, 12289, 128) for _ in range(2))
            shape = Shape(block, sparsity, "random", draw.randrange(*columns), m, k, BF16)
            yield Row(f"{options.seed}: {shape}", (group,), partial(against_dense, shape))
