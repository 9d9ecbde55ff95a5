"""What the extension needs from PyTorch, and the checks that all operators share.

The extension calls `describe`, `current_stream`, `cpu_threads`, `workspace`, `copy_input`,
`copy_output`, `write_back` and `refuse_gradient` by name, and reads `Tensor`, `PARAMETER` and
`forward_ad`.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch._C import _has_storage, _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from . import _native

T = TypeVar("T")

# The enumerations of tilefish.h.
_BACKENDS = {"cpu": 0, "cuda": 1}
_OPERATORS = {"attention": 0, "gemm": 1, "nvfp4_gemm": 1, "bsr_matmul": 2}
_DTYPES = {getattr(torch, name): number for number, name in enumerate(_native.dtypes()) if name}
_MAX_DIMS = 5

HALF_TYPES = (torch.float16, torch.bfloat16)
PARAMETER = torch.nn.Parameter
PLAIN_TYPES = (Tensor, PARAMETER)
EXCHANGE_API = getattr(Tensor, "__dlpack_c_exchange_api__", None)

cpu_threads = torch.get_num_threads


def describe(name: str, x: Tensor) -> tuple[int, int, int, int, tuple[int, ...], tuple[int, ...]]:
    """A tensor's view, without DLPack: PyTorch is too old, or the tensor is odd or unusable."""
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is sparse or nested; expected a plain strided tensor")
    if x.dtype not in _DTYPES:
        raise TypeError(f"{name} has type {x.dtype}, which no operator takes")
    if x.dim() > _MAX_DIMS:
        raise ValueError(f"{name} has {x.dim()} dimensions; expected at most {_MAX_DIMS}")
    device = x.device
    backend = backend_of(name, device)
    # A tensor under vmap has no storage, and a wrapper's address is an offset from NULL.
    if not _has_storage(x) or (x.data_ptr() == x.storage_offset() * x.element_size() and x.numel()):
        raise TypeError(f"{name} is a {type(x).__name__} with no memory; expected a plain tensor")
    return x.data_ptr(), _DTYPES[x.dtype], backend, device.index or 0, x.shape, x.stride()


def backend_of(name: str, device: torch.device) -> int:
    # PyTorch's ROCm builds call their GPUs "cuda" too.
    if device.type not in _BACKENDS or (device.type == "cuda" and torch.version.hip):
        raise NotImplementedError(f"{name} is on {device}; expected the CPU or an NVIDIA GPU")
    return _BACKENDS[device.type]


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def workspace(size: int, backend: int, device: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device if backend else "cpu")


def copy_input(name: str, x: Tensor) -> Tensor:
    # Unlike contiguous(), this also cures a misaligned pointer.
    return x.clone(memory_format=torch.contiguous_format)


def refuse_self_overlap(name: str, x: Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(f"{name} has strides {x.stride()}, so it may overlap itself")
        reach += stride * (size - 1)


def copy_output(name: str, x: Tensor) -> Tensor:
    refuse_self_overlap(name, x)
    return copy_input(name, x)


def write_back(staged: list[tuple[Tensor, Tensor]]) -> None:
    for out, copy in staged:
        out.copy_(copy)


def refuse_gradient(name: str, x: Tensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{name} requires a gradient, and Tilefish has no backward pass; "
            "use torch.no_grad(), torch.inference_mode() or detach()"
        )
    if x.layout == torch.strided and forward_ad.unpack_dual(x).tangent is not None:
        raise NotImplementedError(f"{name} carries a forward-mode gradient, which Tilefish lacks")


def require(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected {kind.__name__}")
    return value


def choose(name: str, value: str, choices: Mapping[str, T]) -> T:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
    return choices[value]


def autocast_input(x: Tensor) -> Tensor:
    """A module's input. Autocast leaves a norm's result in fp32, for the next layer to cast."""
    if _is_any_autocast_enabled() and isinstance(x, Tensor) and x.dtype == torch.float32:
        device = x.device.type
        if device in _BACKENDS and torch.is_autocast_enabled(device):
            return x.to(torch.get_autocast_dtype(device))
    return x


def writable(out: Tensor, traced: bool) -> Tensor:
    """The tensor that a call writes for the caller's `out`. Hand it to `delivered` afterwards."""
    require("out", out, Tensor)
    # Inductor can lose the offset of a view that an operator writes, but not that of a copy_. The
    # extension does not ask an output whether it is negated, since most are new.
    if traced or out.is_neg():
        return torch.empty_like(out)
    increment_version(out)  # so that a backward pass that saved it fails
    return out


def delivered(written: Tensor, out: Tensor) -> Tensor:
    return out if written is out else out.copy_(written)


def product_output(
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    shape: Sequence[int],
    default_dtype: torch.dtype,
    device: torch.device,
    traced: bool,
) -> Tensor:
    """The tensor that a GEMM writes: a new one, or `writable(out)`."""
    if out is None:
        return torch.empty(*shape, dtype=out_dtype or default_dtype, device=device)
    if require("out", out, Tensor).shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}; expected {list(shape)}")
    if out_dtype is not None and out.dtype != out_dtype:
        raise ValueError(f"out has type {out.dtype}; expected out_dtype, {out_dtype}")
    return writable(out, traced)


def variants(operator: str, device: torch.device | str = "cpu") -> list[str]:
    """The kernels that `device` can run for "attention", "gemm" or "bsr_matmul"."""
    device = torch.device(device)
    backend = backend_of("device", device)
    index = torch.cuda.current_device() if backend and device.index is None else device.index
    return _native.variants(choose("operator", operator, _OPERATORS), backend, index or 0)


_native.setup(sys.modules[__name__], EXCHANGE_API)
