"""The fronts of `gemm` that take only NVFP4 weights."""

import torch
from torch import Tensor

from ._gemm import Activation, gate_of, gemm
from ._nvfp4 import NVFP4
from ._torch import require


def nvfp4_gemm(
    a: Tensor | NVFP4,
    b: NVFP4,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`gemm`'s a @ b.T + bias."""
    require("b", b, NVFP4)
    return gemm(a, b, bias=bias, out_dtype=out_dtype, out=out, variant=variant)


def nvfp4_dual_gemm(
    a: Tensor | NVFP4,
    b1: NVFP4,
    b2: NVFP4,
    *,
    activation: Activation = "silu",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`gemm`'s activation(a @ b1.T) * (a @ b2.T)."""
    b1, b2 = require("b1", b1, NVFP4), require("b2", b2, NVFP4)
    return gemm(a, b1, b2=b2, activation=activation, out_dtype=out_dtype, out=out, variant=variant)


def nvfp4_grouped_gemm(
    a: Tensor | NVFP4,
    b: NVFP4,
    ends: Tensor,
    *,
    b2: NVFP4 | None = None,
    activation: Activation = "silu",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`gemm` with `ends`. The activation counts only with `b2`."""
    b, ends = require("b", b, NVFP4), require("ends", ends, Tensor)
    if b2 is None:
        gate_of(activation)
        activation = "silu"
    else:
        require("b2", b2, NVFP4)
    return gemm(
        a, b, b2=b2, ends=ends, activation=activation, out_dtype=out_dtype, out=out, variant=variant
    )
