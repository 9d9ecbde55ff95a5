"""A planned block-sparse matrix, and its product with a dense or a block-sparse one."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from . import _native, _ops
from ._blocks import (
    Blocks,
    Pair,
    block_pair,
    check_pattern,
    grid_of,
    narrowed,
    rows_of,
    summed,
    to_blocks,
    value_type,
)
from ._torch import delivered, product_output, require

P = ParamSpec("P")
T = TypeVar("T")

# Freeing a plan waits for the device, which would spoil a graph capture. Plans that die during one
# wait here until another is freed.
_unfreed: list[object] = []


def with_room(make: Callable[P, T]) -> Callable[P, T]:
    """A plan's memory comes from the driver, which cannot reach PyTorch's idle cache.

    All of `make` runs again, since a temporary of its first run would pin a segment of that cache.
    """

    @functools.wraps(make)
    def retried(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.suppress(MemoryError):
            return make(*args, **kwargs)
        torch.cuda.empty_cache()
        return make(*args, **kwargs)

    return retried


class _PlanOwner:
    """Holds a plan of the extension's, and never lets a graph capture see it freed."""

    _plan: "_native._Plan"
    _device: torch.device

    def __del__(self) -> None:
        # Module globals may be gone while the interpreter shuts down.
        if torch is not None and hasattr(self, "_plan") and self._device.type == "cuda":
            _unfreed.append(self._plan)
            if not torch.cuda.is_current_stream_capturing():
                _unfreed.clear()


class _Product(_PlanOwner):
    @with_room
    def __init__(self, a: "BlockSparse", b: "BlockSparse", variant: str | None) -> None:
        self._device = a._device
        if a._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("call a.plan_with(b) before the graph capture that multiplies them")
        self._plan = _native.bsr_product_create(a._plan, b._plan, variant)


class BlockSparse(_PlanOwner):
    """A block-sparse matrix with its plan. It owns a copy of the values, and serves any N.

    Making one synchronises, so do it before a graph capture, and keep it as long as the graph.

    Args:
        matrix: a PyTorch matrix, sparse or dense, a NumPy array or a SciPy sparse matrix.
            Duplicates are summed. A dense matrix keeps the blocks that are not all zero.
        block: a side or (height, width). It is required unless `matrix` is BSR.
        dtype: fp16 or bf16; by default the matrix's if it is one of them, else fp16. A value that
            overflows it is an error.
        device: by default the matrix's.
        merge: whether the plan may store larger blocks, within 5 times the memory, if faster.
        typical_n: the columns of the dense operand that a GPU plan should be fastest for, such
            as the tokens of a call. Any number works either way. By default it favours thousands,
            and with `merge` may keep a second copy for few, within the same 5 times.
        variant: binds the plan to a kernel from `variants("bsr_matmul", device)`.
    """

    @with_room
    def __init__(
        self,
        matrix: object,
        block: int | Pair | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        merge: bool = True,
        typical_n: int = 0,
        variant: str | None = None,
    ) -> None:
        if not 0 <= require("typical_n", typical_n, int) <= 2**30:
            raise ValueError(f"typical_n is {typical_n}; expected 0 to 2^30")
        dtype = value_type(dtype, matrix)
        if device is None:
            device = matrix.device if isinstance(matrix, Tensor) else "cpu"
        shape, offsets, columns, values = to_blocks(
            matrix, None if block is None else block_pair(block), dtype
        )
        values = values.to(device)
        if values.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a BlockSparse cannot be made during a graph capture")

        self._shape = torch.Size(shape)
        self._block = values.shape[1], values.shape[2]
        self._dtype = dtype
        self._device = values.device
        self._row_offsets = offsets.clone()
        self._col_indices = columns.clone()
        self._plan = _native.bsr_create(
            *shape, offsets, columns, values, not merge, typical_n, variant
        )
        self._handle = _ops.new_handle(self)
        self._products: weakref.WeakKeyDictionary[BlockSparse, dict[str | None, _Product]]
        self._products = weakref.WeakKeyDictionary()
        facts = _native.bsr_describe(self._plan)
        self._stored_block, self._stored_blocks, self._nbytes, self._merged = facts
        self._check_duplicate_sums(values)

    def _places(self, row_offsets: Tensor, col_indices: Tensor) -> Tensor:
        """Each block's row-major position in the grid of blocks."""
        columns = grid_of(self._shape, self._block)[1]
        return rows_of(row_offsets) * columns + col_indices

    def _check_duplicate_sums(self, values: Tensor) -> None:
        places = self._places(self._row_offsets, self._col_indices)
        _, owners, counts = torch.unique(places, return_inverse=True, return_counts=True)
        repeated = counts[owners] > 1
        if repeated.any():
            narrowed(summed(places[repeated], values[repeated.to(values.device)])[1], self._dtype)

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def block(self) -> Pair:
        """(height, width) of the pattern's blocks."""
        return self._block

    @property
    def blocks(self) -> int:
        """The number of blocks in the pattern."""
        return len(self._col_indices)

    @property
    def row_offsets(self) -> Tensor:
        """Where each block row starts in `col_indices`; a copy, on the CPU."""
        return self._row_offsets.clone()

    @property
    def col_indices(self) -> Tensor:
        """Each block's column, in the order that `update` takes; a copy, on the CPU."""
        return self._col_indices.clone()

    @property
    def stored_block(self) -> Pair:
        """(height, width) of the blocks that the plan stores, which may not be the pattern's."""
        return self._stored_block

    @property
    def stored_blocks(self) -> int:
        return self._stored_blocks

    @property
    def nbytes(self) -> int:
        """The memory that the plan holds on its device."""
        return self._nbytes

    @property
    def merged(self) -> bool:
        """Whether the plan merged blocks for speed."""
        return self._merged

    def update(self, values: object, *, variant: str | None = None) -> None:
        """Replaces the values and keeps the pattern and the plan.

        `values` is either [blocks, height, width] on this device, in the order of `col_indices`, or
        a matrix as the constructor takes, with nothing outside the pattern. Blocks that already
        have this matrix's type are used unchecked, so that the call can be captured in a graph.
        """
        if isinstance(values, Tensor) and values.layout == torch.strided and values.dim() == 3:
            blocks = narrowed(values, self._dtype)
            if blocks is not values and len(blocks) == self.blocks:  # the library refuses the rest
                self._check_duplicate_sums(blocks)
        else:
            blocks = self._in_pattern(to_blocks(values, self._block, self._dtype))
        _native.bsr_update(self._plan, blocks, variant)

    def _in_pattern(self, matrix: Blocks) -> Tensor:
        if matrix.shape != self._shape:
            raise ValueError(f"values has shape {list(matrix.shape)}; expected {list(self._shape)}")
        check_pattern(matrix, self._block)
        places, values = self._places(matrix.row_offsets, matrix.col_indices), matrix.values
        if (places.diff() <= 0).any():
            places, values = summed(places, values)
        own, order = self._places(self._row_offsets, self._col_indices).sort(stable=True)
        outside = places[~torch.isin(places, own)]
        if len(outside):
            where = divmod(int(outside[0]), grid_of(matrix.shape, self._block)[1])
            raise ValueError(f"values has block {where}; expected only those of the pattern")
        blocks = torch.zeros(len(own), *self._block, dtype=self._dtype, device=self._device)
        slots = order[torch.searchsorted(own, places)].to(self._device)
        blocks[slots] = narrowed(values, self._dtype).to(self._device)
        return blocks

    def _multiply(self, b: Tensor, out: Tensor, variant: str | None, traced: bool) -> None:
        if traced:
            _ops.OPERATORS.bsr_matmul(self._handle, b, out, variant)
        else:
            _native.bsr_matmul(self._plan, b, out, variant)

    def plan_with(self, other: "BlockSparse", *, variant: str | None = None) -> None:
        """Plans `bsr_matmul(self, other)`, which otherwise happens on first use.

        Planning synchronises, so do it before a graph capture. The plan lasts as long as both
        matrices, and follows their updates. Each `variant` has a plan of its own.
        """
        self._product(require("other", other, BlockSparse), variant)

    def _product(self, other: "BlockSparse", variant: str | None) -> "_native._Plan":
        products = self._products.setdefault(other, {})
        if variant not in products:
            # If two threads plan at once, both must use the plan that stays.
            products.setdefault(variant, _Product(self, other, variant))
        return products[variant]._plan

    def __reduce__(self) -> str:
        raise TypeError("a BlockSparse cannot be pickled or copied; keep the matrix it came from")

    def __repr__(self) -> str:
        return (
            f"BlockSparse(shape={list(self._shape)}, block={self._block}, blocks={self.blocks}, "
            f"dtype={self._dtype}, device='{self._device}')"
        )


def bsr_matmul(
    a: BlockSparse,
    b: Tensor | BlockSparse,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """a @ b for b [K, N] of a's type, dense or block-sparse. The result is dense, summed in fp32.

    A dense b and `out` may each be row- or column-major, so `bsr_matmul(w, x.T, out=y.T)` is
    y = x @ w.T with no copy. A block-sparse b is planned on first use: see `plan_with`.
    `out_dtype` is fp16, bf16 or fp32; by default out's type, else a's.
    """
    require("a", a, BlockSparse)
    traced = _ops.tracing()
    if isinstance(b, BlockSparse):
        shape = a._shape[0], b._shape[1]
        written = product_output(out, out_dtype, shape, a._dtype, a._device, traced)
        if traced:
            _ops.OPERATORS.bsr_product_matmul(a._handle, b._handle, written, variant)
        else:
            _native.bsr_product_matmul(a._product(b, variant), written, None)
    else:
        sizes = require("b", b, Tensor).shape
        if len(sizes) != 2:
            raise ValueError(f"b has shape {list(sizes)}; expected [{a.shape[1]}, N]")
        shape = a._shape[0], sizes[1]
        written = product_output(out, out_dtype, shape, a._dtype, a._device, traced)
        a._multiply(b, written, variant, traced)
    return written if out is None else delivered(written, out)
