"""The fused gate kernel that follows cuBLAS in the dual GEMM's peer."""

import triton
import triton.language as tl
from torch import Tensor

_WIDTH = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _gate(products, out, n, width: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0)
    columns = tl.program_id(1) * width + tl.arange(0, width)
    inside = columns < n
    gate = tl.load(products + 2 * row * n + columns, mask=inside).to(tl.float32)
    up = tl.load(products + (2 * row + 1) * n + columns, mask=inside).to(tl.float32)
    result = gate * tl.sigmoid(gate) * up
    tl.store(out + row * n + columns, result.to(out.dtype.element_ty), mask=inside)


def silu_gate(products: Tensor) -> Tensor:
    """silu(products[:, :N]) * products[:, N:], for contiguous products [M, 2 N]."""
    m, n = products.shape[0], products.shape[1] // 2
    out = products.new_empty(m, n)
    _gate[m, triton.cdiv(n, _WIDTH)](products, out, n, _WIDTH)
    return out
