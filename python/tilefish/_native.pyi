from types import ModuleType
from typing import NewType, TypeAlias

from torch import Tensor

_Plan = NewType("_Plan", object)
# data, scales, global scale, layout, rows, k
_Nvfp4: TypeAlias = tuple[Tensor, Tensor | None, float | Tensor, int, int, int]

def setup(hooks: ModuleType, exchange: object, /) -> None: ...
def version() -> str: ...
def variants(operator: int, backend: int, device: int, /) -> list[str]: ...
def load_tuning(path: bytes | None, /) -> None: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    causal: bool,
    scale: float | None,
    mask: Tensor | None,
    lse: Tensor | None,
    window: tuple[int, int],
    softcap: float,
    sinks: Tensor | None,
    kv_lengths: Tensor | None,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    variant: str | None,
    /,
) -> None: ...
def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    causal: bool,
    scale: float | None,
    mask: Tensor | None,
    variant: str | None,
    /,
) -> None: ...
def attention_merge(
    outs: tuple[Tensor, ...],
    lses: tuple[Tensor, ...],
    out: Tensor,
    lse: Tensor,
    variant: str | None,
    /,
) -> None: ...
def nvfp4_bytes(layout: int, rows: int, k: int, /) -> tuple[int, int]: ...
def nvfp4_gemm(
    a: Tensor | _Nvfp4,
    b: _Nvfp4,
    b2: _Nvfp4 | None,
    out: Tensor,
    bias: Tensor | None,
    ends: Tensor | None,
    activation: int,
    variant: str | None,
    /,
) -> None: ...
def nvfp4_quantize(
    x: Tensor, out: _Nvfp4, find_global_scale: bool, variant: str | None, /
) -> None: ...
def nvfp4_dequantize(x: _Nvfp4, out: Tensor, variant: str | None, /) -> None: ...
def nvfp4_repack(x: _Nvfp4, out: _Nvfp4, variant: str | None, /) -> None: ...
def bsr_create(
    rows: int,
    cols: int,
    row_offsets: Tensor,
    col_indices: Tensor,
    values: Tensor,
    merge: bool,
    typical_n: int,
    variant: str | None,
    /,
) -> _Plan: ...

# block, blocks, bytes, merged
def bsr_describe(plan: _Plan, /) -> tuple[tuple[int, int], int, int, bool]: ...
def bsr_update(plan: _Plan, values: Tensor, variant: str | None, /) -> None: ...
def bsr_matmul(plan: _Plan, b: Tensor, out: Tensor, variant: str | None, /) -> None: ...
def bsr_product_create(a: _Plan, b: _Plan, variant: str | None, /) -> _Plan: ...
def bsr_product_matmul(product: _Plan, out: Tensor, variant: str | None, /) -> None: ...
