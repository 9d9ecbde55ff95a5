"""Two sparse peers: PyTorch's Triton BSR kernel, and cuSPARSE's Blocked-ELL product."""

import ctypes
import weakref
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path

import torch
from harness.problem import Call, Peers, copies, installed
from torch import Tensor

# By block: the tile widths, warps and stages that won a search on an H100. PyTorch's defaults take
# about twice as long.
TRITON_SETTINGS = {
    128: [(128, 8, 5)],
    64: [(256, 4, 5), (256, 8, 5), (128, 4, 5)],
    32: [(256, 4, 5)],
    16: [(256, 2, 3)],
}


def _triton(a: Tensor, b: Tensor, sets: int, width: int, warps: int, stages: int) -> Call:
    addmm = installed("torch.sparse._triton_ops").bsr_dense_addmm
    left, right, n = copies(a, sets), copies(b, sets), b.shape[1]
    meta = {"SPLIT_N": n // width, "GROUP_SIZE_ROW": 4, "num_warps": warps, "num_stages": stages}

    def call(i: int) -> Tensor:
        out = b.new_empty(a.shape[0], n)
        addmm(out, left[i], right[i], beta=0, out=out, meta=dict(meta))
        return out

    return call


# From cusparse.h and library_types.h.
_REAL_32F, _REAL_16F = 0, 2
_INDEX_32I, _BASE_ZERO, _NO_TRANSPOSE = 2, 0, 0
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_BLOCKED_ELL_ALG1 = 13


@cache
def _library() -> ctypes.CDLL:
    """The cuSPARSE that PyTorch has loaded."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/libcusparse.so" in line:
            return ctypes.CDLL(line[line.index("/") :])
    raise OSError("PyTorch has not loaded libcusparse")


def _cusparse(function: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cusparse{function}")(*arguments):
        raise RuntimeError(f"cusparse{function} returned status {status}")


@cache
def _handle() -> c_void_p:
    handle = c_void_p()
    _cusparse("Create", byref(handle))
    return handle


def blocked_ell(a: Tensor) -> tuple[Tensor, Tensor]:
    """A BSR matrix's columns [block rows, longest], padded with -1, and values [rows, width]."""
    counts, blocks = a.crow_indices().diff(), a.values()
    used = torch.arange(int(counts.max()), device=a.device) < counts[:, None]
    columns = torch.full(used.shape, -1, dtype=torch.int32, device=a.device)
    columns[used] = a.col_indices().int()
    values = blocks.new_zeros(*used.shape, *blocks.shape[1:])
    values[used] = blocks
    return columns, values.transpose(1, 2).reshape(a.shape[0], -1).contiguous()


class BlockedEllProduct:
    """A callable fp16 product with fp32 sums. The result is row- or column-major, as b is."""

    def __init__(self, columns: Tensor, values: Tensor, b: Tensor) -> None:
        if not all(x.is_cuda for x in (columns, values, b)):  # cuSPARSE would not check
            raise ValueError("Blocked-ELL got a tensor on the host; expected all on a GPU")
        rows, n = len(values), b.shape[1]
        self._out = b.new_empty(rows, n) if b.stride(1) == 1 else b.new_empty(n, rows).T
        self._inputs = columns, values, b
        a = c_void_p()
        sizes = map(c_int64, (rows, len(b), rows // len(columns), values.shape[1]))
        pointers = c_void_p(columns.data_ptr()), c_void_p(values.data_ptr())
        _cusparse(
            "CreateBlockedEll", byref(a), *sizes, *pointers, _INDEX_32I, _BASE_ZERO, _REAL_16F
        )
        weakref.finalize(self, _cusparse, "DestroySpMat", a)
        self._arguments = (
            _handle(), _NO_TRANSPOSE, _NO_TRANSPOSE, byref(c_float(1)), a, self._dense(b),
            byref(c_float(0)), self._dense(self._out), _REAL_32F, _BLOCKED_ELL_ALG1,
        )  # fmt: skip
        size = c_size_t()
        _cusparse("SpMM_bufferSize", *self._arguments, byref(size))
        self._workspace = b.new_empty(max(size.value, 16), dtype=torch.uint8)

    def _dense(self, x: Tensor) -> c_void_p:
        matrix = c_void_p()
        sizes = map(c_int64, (*x.shape, max(x.stride())))
        order = _ROW_MAJOR if x.stride(1) == 1 else _COLUMN_MAJOR
        _cusparse("CreateDnMat", byref(matrix), *sizes, c_void_p(x.data_ptr()), _REAL_16F, order)
        weakref.finalize(self, _cusparse, "DestroyDnMat", matrix)
        return matrix

    def __call__(self) -> Tensor:
        _cusparse("SetStream", _handle(), c_void_p(torch.cuda.current_stream().cuda_stream))
        _cusparse("SpMM", *self._arguments, c_void_p(self._workspace.data_ptr()))
        return self._out


def _cusparse_call(a: Tensor, b: Tensor, sets: int, row_major: bool) -> Call:
    columns, values = blocked_ell(a)
    b = b if row_major else b.T.contiguous().T
    operands = zip(copies(values, sets), copies(b, sets), strict=True)
    products = [BlockedEllProduct(columns, *pair) for pair in operands]
    return lambda i: products[i]()


def contenders(a: Tensor, b: Tensor, sets: int) -> Peers:
    n = b.shape[1]
    settings = TRITON_SETTINGS[a.values().shape[1]] if n >= 256 else [(n, 4, 5)]
    return {
        **{f"Triton/{setting}": partial(_triton, a, b, sets, *setting) for setting in settings},
        "Blocked-ELL/row-major": partial(_cusparse_call, a, b, sets, True),
        "Blocked-ELL/column-major": partial(_cusparse_call, a, b, sets, False),
    }
