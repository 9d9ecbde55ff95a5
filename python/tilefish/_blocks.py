"""Cutting PyTorch, NumPy and SciPy matrices into blocks, and pruning by block.

A sparse input is never made dense: time and memory follow its entries and the blocks they touch.
"""

import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ._torch import HALF_TYPES, refuse_gradient, require

Pair: TypeAlias = tuple[int, int]


class Blocks(NamedTuple):
    """A matrix in BSR form. The indices are on the CPU; `values` is [blocks, height, width]."""

    shape: Pair
    row_offsets: Tensor
    col_indices: Tensor
    values: Tensor


def block_pair(block: int | Pair) -> Pair:
    try:
        sides = block if isinstance(block, tuple | list) else (block, block)
        height, width = map(operator.index, sides)
    except (TypeError, ValueError):
        raise TypeError(f"block is {block!r}; expected an integer or (height, width)") from None
    if height < 1 or width < 1:
        raise ValueError(f"block is {block!r}; expected positive sides")
    return height, width


def grid_of(shape: Sequence[int], block: Pair) -> Pair:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def rows_of(row_offsets: Tensor) -> Tensor:
    """The row of each stored entry."""
    return torch.repeat_interleave(row_offsets.long().diff())


def value_type(dtype: torch.dtype | None, source: object) -> torch.dtype:
    """`dtype`, checked. By default it is `source`'s if that is bf16, else fp16."""
    if dtype is None:
        is_bf16 = getattr(source, "dtype", None) is torch.bfloat16
        return torch.bfloat16 if is_bf16 else torch.float16
    if dtype not in HALF_TYPES:
        raise TypeError(f"dtype is {dtype!r}; expected torch.float16 or torch.bfloat16")
    return dtype


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` in `dtype`. A finite value that would become infinite is an error."""
    if values.dtype == dtype:
        return values
    if values.is_complex():
        raise TypeError(f"the matrix has type {values.dtype}; expected a real one")
    result = values.to(dtype)
    overflows = result.isinf() & values.isfinite()
    if overflows.any():
        raise ValueError(
            f"the value {values[overflows][0].item()} overflows {dtype}, whose largest is "
            f"{torch.finfo(dtype).max:g}"
        )
    return result


def to_blocks(matrix: object, block: Pair | None, dtype: torch.dtype) -> Blocks:
    """Blocks of `dtype`. Those of a BSR matrix are kept as they come, for the library to check."""
    if isinstance(matrix, Blocks):
        return _from_compressed(matrix, block, dtype)
    if isinstance(matrix, Tensor):
        refuse_gradient("matrix", matrix)
        if matrix.is_meta:
            raise NotImplementedError("matrix is on meta; expected a device that holds its values")
        if matrix.dim() != 2 or (matrix.layout != torch.strided and matrix.dense_dim()):
            raise ValueError(f"matrix has shape {list(matrix.shape)}; expected a plain 2-D matrix")
        return _from_torch(matrix.detach(), block, dtype)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(matrix, numpy.ndarray):
        return to_blocks(_from_numpy(matrix), block, dtype)
    scipy_sparse = sys.modules.get("scipy.sparse")
    if scipy_sparse is None or not scipy_sparse.issparse(matrix):
        raise TypeError(
            f"matrix is of type {type(matrix).__name__}; expected a Tensor, a NumPy array or a "
            "SciPy sparse matrix"
        )
    return _from_scipy(matrix, block, dtype)


def _from_torch(matrix: Tensor, block: Pair | None, dtype: torch.dtype) -> Blocks:
    shape = matrix.shape[0], matrix.shape[1]
    if matrix.layout == torch.strided:
        return _from_dense(matrix, _given(block), dtype)
    if matrix.layout in (torch.sparse_csr, torch.sparse_bsr):
        offsets, columns = matrix.crow_indices().cpu(), matrix.col_indices().cpu()
        return _from_compressed(Blocks(shape, offsets, columns, matrix.values()), block, dtype)
    entries = matrix.to_sparse_coo()
    rows, cols = entries._indices().cpu()
    return _from_entries(shape, rows, cols, entries._values(), _given(block), dtype)


def _from_numpy(array: Any) -> Tensor:
    """A copy, since PyTorch takes no negative strides, foreign byte order or read-only memory."""
    if array.dtype.kind not in "biuf" or hasattr(array, "mask"):
        raise TypeError(
            f"matrix is a {type(array).__name__} of {array.dtype}; expected real numbers, unmasked"
        )
    narrow = array.dtype.kind == "f" and array.itemsize <= 4
    return torch.from_numpy(array.astype("float32" if narrow else "float64", order="C"))


def _from_scipy(matrix: Any, block: Pair | None, dtype: torch.dtype) -> Blocks:
    if len(matrix.shape) != 2:
        raise ValueError(f"matrix has shape {list(matrix.shape)}; expected a plain 2-D matrix")
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    wide = "complex128" if matrix.dtype.kind == "c" else "float64"
    compressed = matrix.format in ("csr", "bsr")
    if not compressed:
        matrix = matrix.tocoo()
    first, second = (matrix.indptr, matrix.indices) if compressed else (matrix.row, matrix.col)
    first, second = (torch.from_numpy(x.astype("int64")) for x in (first, second))
    values = torch.from_numpy(matrix.data.astype(wide))
    if compressed:
        return _from_compressed(Blocks(shape, first, second, values), block, dtype)
    return _from_entries(shape, first, second, values, _given(block), dtype)


def _given(block: Pair | None) -> Pair:
    if block is None:
        raise ValueError("block is None; expected a block size, since the matrix is not BSR")
    return block


def _from_compressed(matrix: Blocks, block: Pair | None, dtype: torch.dtype) -> Blocks:
    """From BSR, or from CSR, whose values have one dimension."""
    values = matrix.values
    if values.dim() == 3 and block in (None, values.shape[1:]):
        return matrix._replace(values=narrowed(values, dtype))
    block = _given(block)
    height, width = values.shape[1:] or (1, 1)
    check_pattern(matrix, (height, width))
    rows, cols = torch.broadcast_tensors(
        rows_of(matrix.row_offsets)[:, None, None] * height + _count_to(height)[:, None],
        matrix.col_indices.long()[:, None, None] * width + _count_to(width),
    )
    return _from_entries(
        matrix.shape, rows.flatten(), cols.flatten(), values.flatten(), block, dtype
    )


def _count_to(end: int) -> Tensor:
    return torch.arange(end, device="cpu")


def check_pattern(matrix: Blocks, block: Pair) -> None:
    """PyTorch and SciPy let a matrix be built from indices that they have not checked."""
    offsets, count = matrix.row_offsets, len(matrix.values)
    rows, cols = grid_of(matrix.shape, block)
    if len(offsets) != rows + 1 or offsets[0] != 0:
        raise ValueError(f"row_offsets is {offsets}; expected {rows + 1} values, from 0")
    falls = (offsets.diff() < 0).nonzero()
    if len(falls):
        at = int(falls[0]) + 1
        raise ValueError(
            f"row_offsets[{at}] is {int(offsets[at])}; expected at least {int(offsets[at - 1])}"
        )
    if not offsets[-1] == len(matrix.col_indices) == count:
        raise ValueError(
            f"row_offsets[{rows}] is {int(offsets[-1])} and col_indices has "
            f"{len(matrix.col_indices)} values; expected both to be {count}, the values stored"
        )
    _check_range("col_indices", matrix.col_indices, cols)


def _check_range(name: str, indices: Tensor, end: int) -> None:
    outside = ((indices < 0) | (indices.long() >= end)).nonzero()
    if len(outside):
        at = int(outside[0])
        raise ValueError(f"{name}[{at}] is {int(indices[at])}; expected 0 to {end - 1}")


def _from_entries(
    shape: Pair, rows: Tensor, cols: Tensor, values: Tensor, block: Pair, dtype: torch.dtype
) -> Blocks:
    _check_range("row_indices", rows, shape[0])
    _check_range("col_indices", cols, shape[1])
    height, width = block
    grid = grid_of(shape, block)
    places, owners = torch.unique(rows // height * grid[1] + cols // width, return_inverse=True)
    slots, sums = summed((owners * height + rows % height) * width + cols % width, values)
    blocks = torch.zeros(len(places), height, width, dtype=dtype, device="cpu")
    blocks.view(-1)[slots] = narrowed(sums, dtype)
    return Blocks(shape, *_pattern(places, grid), blocks)


def summed(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys, and their values summed in fp64: on the CPU, whose order is fixed."""
    distinct, owners = torch.unique(keys, return_inverse=True)
    values = values.cpu() if values.is_complex() else values.to("cpu", torch.float64)
    sums = values.new_zeros(len(distinct), *values.shape[1:])
    return distinct, sums.index_add_(0, owners, values)


def _pattern(places: Tensor, grid: Pair) -> tuple[Tensor, Tensor]:
    """Row offsets and columns of the blocks at sorted row-major `places`."""
    return torch.searchsorted(places, _count_to(grid[0] + 1) * grid[1]), places % max(grid[1], 1)


def _tiled(matrix: Tensor, block: Pair) -> Tensor:
    """[block rows, block columns, height, width], with zeros where a block overhangs."""
    rows, cols = grid_of(matrix.shape, block)
    whole = rows * block[0], cols * block[1]
    if matrix.shape != whole:  # pad() refuses an empty side up to PyTorch 2.8
        given, matrix = matrix, matrix.new_zeros(whole)
        matrix[: given.shape[0], : given.shape[1]] = given
    return matrix.reshape(rows, block[0], cols, block[1]).transpose(1, 2)


def _from_dense(matrix: Tensor, block: Pair, dtype: torch.dtype) -> Blocks:
    tiles = _tiled(matrix, block)
    used = (tiles != 0).any(3).any(2)
    pattern = _pattern(used.flatten().nonzero().flatten().cpu(), (len(used), used.shape[1]))
    return Blocks((matrix.shape[0], matrix.shape[1]), *pattern, narrowed(tiles[used], dtype))


def prune_blocks(weight: Tensor, block: int | Pair, sparsity: float) -> Tensor:
    """A dense copy of `weight` in which the blocks of least Frobenius norm are zero.

    It clears round(sparsity * blocks) of them. `BlockSparse(result, block)` stores the rest.
    """
    height, width = block_pair(block)
    if require("weight", weight, Tensor).layout != torch.strided or not weight.is_floating_point():
        raise TypeError(f"weight is {weight.layout}, {weight.dtype}; expected dense floating point")
    if weight.dim() != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected a matrix")
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity is {sparsity}; expected 0 to 1")
    tiles = _tiled(weight.detach(), (height, width))
    norms = torch.linalg.vector_norm(tiles, dim=(2, 3), dtype=torch.float64)
    weakest = norms.flatten().argsort(stable=True)[: round(sparsity * norms.numel())]
    cleared = norms.new_zeros(norms.numel(), dtype=torch.bool).index_fill_(0, weakest, True)
    mask = cleared.view(norms.shape).repeat_interleave(height, 0).repeat_interleave(width, 1)
    return weight.masked_fill(mask[: weight.shape[0], : weight.shape[1]], 0)
