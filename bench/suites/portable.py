"""The portable kernels on some rows of the other suites, against the peers that every GPU has."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from harness.machine import is_portable
from harness.problem import Options, Problem, Row

from .attention import rows as attention
from .attention.pytorch import sdpa_contenders
from .gemm.nvfp4 import DUAL_SHAPES, dual_row
from .sparse.rows import SHAPES, against_dense


def _guarded(make: Callable[[torch.device], Problem], device: torch.device) -> Problem:
    if not is_portable(device):
        raise RuntimeError("this suite needs TILEFISH_ARCH=sm80 on a Hopper GPU")
    return make(device)


def _rows() -> Iterator[Row]:
    for step in attention.STEPS["dense",][2:]:
        yield Row(step.name, ("attention",), partial(attention.problem, step, sdpa_contenders))
    for shape in DUAL_SHAPES:
        yield dual_row("fp16", *shape)._replace(groups=("dual GEMM, 256 and 512 tokens",))
    yield dual_row("fp16", 16, 4096, 7168)._replace(groups=("dual GEMM, 16 tokens",))
    yield Row(str(SHAPES[0]), ("block-sparse",), partial(against_dense, SHAPES[0]))


def rows(_: Options) -> Iterator[Row]:
    return (row._replace(make=partial(_guarded, row.make)) for row in _rows())
