"""A `custom_kernel(data)` for each of GPU MODE's four NVFP4 problems.

Their tensors keep the batch dimension L last in shape but outermost in memory, so each function
only permutes views. Every call brings new operands, so nothing is prepacked, and there are no
global scales. To enter one problem, export `custom_kernel = CUSTOM_KERNELS["dual"]`.

On a B200, `TILEFISH_ARCH=sm100` in the environment puts these calls on the FP4 tensor cores. They
then read the problems' blocked scales in place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tilefish


def _matrices(data: Tensor, scales: Tensor) -> tilefish.NVFP4:
    """[L, rows, K] from codes [rows, K/2, L] and blocked scales [32, 4, rows/128, 4, K/64, L]."""
    tiles = scales.view(torch.uint8).permute(5, 2, 4, 0, 1, 3).flatten(1)
    return tilefish.NVFP4(data.view(torch.uint8).permute(2, 0, 1), tiles, scale_layout="blocked")


def dual_gemm(data: Sequence[Tensor]) -> Tensor:
    """c = silu(a @ b1.T) * (a @ b2.T)"""
    a, b1, b2, _, _, _, sfa, sfb1, sfb2, c = data
    operands = _matrices(a, sfa), _matrices(b1, sfb1), _matrices(b2, sfb2)
    tilefish.nvfp4_dual_gemm(*operands, out=c.permute(2, 0, 1))
    return c


def gemm(data: Sequence[Tensor]) -> Tensor:
    """c = a @ b.T"""
    a, b, _, _, sfa, sfb, c = data
    tilefish.nvfp4_gemm(_matrices(a, sfa), _matrices(b, sfb), out=c.permute(2, 0, 1))
    return c


def gemv(data: Sequence[Tensor]) -> Tensor:
    """c = a @ b[0]. The large operand is a, so it goes in as the weights, and c is transposed."""
    a, b, _, _, sfa, sfb, c = data
    tilefish.nvfp4_gemm(_matrices(b[:1], sfb[:, :, :1]), _matrices(a, sfa), out=c.permute(2, 1, 0))
    return c


def group_gemm(data: Sequence[Sequence[Sequence[Any]]]) -> list[Tensor]:
    """c = a @ b.T for each group.

    The groups are separate tensors that may differ in N and K, so each is a call of its own.
    `nvfp4_grouped_gemm` needs them stacked, and stacking would copy all the weights.
    """
    tensors, _, scales, _ = data
    for (a, b, c), (sfa, sfb) in zip(tensors, scales, strict=True):
        tilefish.nvfp4_gemm(_matrices(a, sfa), _matrices(b, sfb), out=c.permute(2, 0, 1))
    return [c for _, _, c in tensors]


CUSTOM_KERNELS: dict[str, Callable[[Any], Tensor | list[Tensor]]] = {
    "dual": dual_gemm,
    "gemm": gemm,
    "gemv": gemv,
    "group": group_gemm,
}
