"""Two sparse peers: PyTorch's Triton BSR kernel, and cuSPARSE's Blocked-ELL product."""

import ctypes
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor


class TritonSetting(NamedTuple):
    width: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"width {self.width}, {self.warps} warps, {self.stages} stages"


def triton_settings(block: int, n: int) -> list[TritonSetting]:
    """Settings worth trying. PyTorch's defaults take about twice as long on an H100."""
    if n < 256:
        choices = [(n, 4, 3), (n, 4, 5), (n, 2, 5)]
    elif block >= 128:
        choices = [(256, 8, 2), (256, 8, 3), (128, 4, 3), (128, 8, 5)]
    elif block == 64:
        choices = [(256, 4, 3), (256, 4, 5), (256, 8, 5), (128, 4, 5)]
    else:
        choices = [(256, 2, 3), (256, 4, 3), (256, 4, 5), (128, 2, 5)]
    return [TritonSetting(*choice) for choice in choices]


def triton_product(a: Tensor, b: Tensor, setting: TritonSetting) -> Tensor:
    from torch.sparse._triton_ops import bsr_dense_addmm  # importing it loads Triton

    out = b.new_empty(a.shape[0], b.shape[1])
    meta = {
        "SPLIT_N": b.shape[1] // setting.width,
        "GROUP_SIZE_ROW": 4,
        "num_warps": setting.warps,
        "num_stages": setting.stages,
    }
    bsr_dense_addmm(out, a, b, beta=0, out=out, meta=meta)
    return out


@cache
def compile_triton(problems: Iterable[tuple[int, int]], device: torch.device) -> None:
    """Compiles every setting for each (block, N) side by side, on small matrices.

    This only saves time: a setting that fails here fails again in its race, which records why.
    """
    tasks = []
    for block, n in problems:
        # Triton specialises on whether the number of blocks is a multiple of 16, as it always is.
        offsets = torch.arange(17, dtype=torch.int32, device=device)
        values = torch.zeros(16, block, block, dtype=torch.float16, device=device)
        a = torch.sparse_bsr_tensor(offsets, offsets[:16] * 0, values, (16 * block, block))
        b = values.new_zeros(block, n)
        tasks += [(a, b, setting) for setting in triton_settings(block, n)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(tasks)) as pool:
        # The first runs alone, because Triton sets itself up on first use.
        pool.submit(triton_product, *tasks[0]).exception()
        for task in tasks[1:]:
            pool.submit(triton_product, *task)
    torch.cuda.synchronize()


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
