"""What 4-bit matrices of every format share: holding, converting and storing them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import ClassVar, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from . import _native
from ._ops import OPERATORS, tracing
from ._torch import choose, require

Q = TypeVar("Q", bound="Quantized")
GlobalScale: TypeAlias = float | Sequence[float] | Tensor
ScaleLayout: TypeAlias = Literal["plain", "blocked"]
Precision: TypeAlias = Literal["exact", "fp8"]
# What a matrix's bytes mean, as tlf_matrix's format, block, scale_dtype and has_zeros.
Scheme: TypeAlias = tuple[int, int, int, int]
Parts: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]  # data, scales, zeros
# A matrix as a call takes it: data, scales, global scales, global scale, facts and zeros.
Operand: TypeAlias = tuple[
    Tensor | None, Tensor | None, Tensor | None, float, tuple[int, ...], Tensor | None
]

ABSENT: Operand = (None, None, None, 1.0, (), None)

# The enumerations of tilefish.h. Stored matrices hold these numbers, which never change.
PRECISIONS = {"exact": 0, "fp8": 1}
PLAIN, BLOCKED, PREPACKED_V1, PREPACKED = 0, 1, 2, 3
SCALE_TYPES = {0: torch.uint8, 1: torch.float16, 2: torch.bfloat16}
_LAYOUT_NAMES = ("plain", "blocked", "prepacked_v1", "prepacked_v2")
_PART_NAMES = ("data", "scales", "zeros")


def as_bytes(name: str, x: Tensor, typed: str = "uint8") -> Tensor:
    if require(name, x, Tensor).dtype == torch.uint8:
        return x
    if x.dtype != getattr(torch, typed, None):
        choices = " or ".join(dict.fromkeys(("uint8", typed)))
        raise TypeError(f"{name} has type {x.dtype}; expected {choices}")
    return x.view(torch.uint8)


def plain_shape(data: Tensor) -> tuple[int, ...]:
    if data.dim() < 2:
        raise ValueError(f"data has shape {list(data.shape)}; expected [..., rows, K/2]")
    return (*data.shape[:-1], 2 * data.shape[-1])


def checked_global_scale(
    value: GlobalScale, batch: Sequence[int], device: torch.device
) -> float | Tensor:
    if isinstance(value, (float, int, Real)):  # torch.compile knows only the first two
        return float(value)
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(value, dtype=torch.float32, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"global_scale is {value!r}; expected a number, a sequence of them or a tensor"
            ) from None
    if value.is_complex():
        raise TypeError(f"global_scale has type {value.dtype}; expected a real one")
    if value.device != device and value.device.type != "cpu":
        raise ValueError(f"global_scale is on {value.device}; expected {device} or the CPU")
    # A lone matrix may have many: one for each group of rows in a grouped GEMM.
    if batch and value.numel() not in (1, math.prod(batch)):
        raise ValueError(
            f"global_scale has {value.numel()} values; expected 1 or {math.prod(batch)}"
        )
    return value.to(device, torch.float32).reshape(-1)


def one_batch_dim(x: Tensor, batch_dims: int) -> Tensor:
    """Joins the leading dimensions of x, since the library knows only one."""
    return x.flatten(0, batch_dims - 1) if batch_dims > 1 else x


def _integers(state: Mapping[str, Tensor], key: str, dims: int) -> list[int]:
    x = require(key, state[key], Tensor)
    if x.is_floating_point() or x.dim() != dims:
        raise ValueError(f"{key} is {x}; expected integers in {dims} dimensions")
    return x.reshape(-1).tolist()


class Quantized:
    """Matrices [..., rows, K] of 4-bit codes, with a scale for each block of them along K.

    It is the base of `NVFP4`, `MXFP4` and `INT4`. Every value is also multiplied by a global scale:
    one number, or one for each matrix in a sequence or tensor. An fp32 tensor on the matrix's
    device is read by each call, not copied.
    """

    # For torch.compile in 2.5, there are no __slots__, and object.__new__ makes each matrix.
    format: ClassVar[str]
    _SCHEMES: ClassVar[tuple[Scheme, ...]] = ()
    _LAYOUTS: ClassVar[tuple[int, ...]] = (PLAIN, PREPACKED)
    _K_STEP: ClassVar[int] = 16  # K is a multiple of it

    def __init__(self) -> None:
        raise TypeError("Quantized is only a base; make an NVFP4, MXFP4 or INT4")

    @classmethod
    def _block(cls, scheme: Scheme) -> int:
        """The values that share a scale, or 0 for a whole row."""
        return cls._K_STEP

    @classmethod
    def _scale_layout(cls, name: str) -> int:
        public = {_LAYOUT_NAMES[layout]: layout for layout in cls._LAYOUTS if layout <= BLOCKED}
        return choose("scale_layout", name, public)

    @classmethod
    def _part_shapes(
        cls, scheme: Scheme, layout: int, shape: Sequence[int]
    ) -> tuple[tuple[int, ...], tuple[int, ...] | None, tuple[int, ...] | None]:
        if len(shape) < 2:
            raise ValueError(f"the matrix has shape {list(shape)}; expected [..., rows, K]")
        *batch, rows, k = shape
        # A tracer cannot follow a call into the library, and the two public layouts need none.
        if layout >= PREPACKED_V1:
            return (*batch, _native.data_bytes((layout, rows, k, *scheme))), None, None
        if k % cls._K_STEP:
            raise ValueError(f"the matrix has K = {k}; expected a multiple of {cls._K_STEP}")
        data, block = (*batch, rows, k // 2), cls._block(scheme)
        if layout == BLOCKED:
            return data, (*batch, 512 * ((rows + 127) // 128) * ((k + 63) // 64)), None
        scales = (*batch, rows, (k + block - 1) // block if block else min(k, 1))
        return data, scales, scales if scheme[3] else None

    def _assign(
        self: Q,
        scheme: Scheme,
        layout: int,
        shape: Sequence[int],
        parts: Parts,
        global_scale: float | Tensor,
    ) -> Q:
        self._scheme = scheme
        self._layout = layout
        self._shape = torch.Size(shape)
        self._facts = layout, shape[-2], shape[-1], *scheme
        self._data, self._scales, self._zeros = parts
        self._device = parts[0].device
        self._global_scale = global_scale
        return self

    def _assign_checked(
        self: Q,
        scheme: Scheme,
        layout: int,
        shape: Sequence[int],
        parts: Parts,
        global_scale: GlobalScale,
    ) -> Q:
        device, types = parts[0].device, (torch.uint8, SCALE_TYPES[scheme[2]], torch.uint8)
        shapes = self._part_shapes(scheme, layout, shape)
        for name, part, expected, dtype in zip(_PART_NAMES, parts, shapes, types, strict=True):
            found = None if part is None else tuple(part.shape)
            if found != expected:
                raise ValueError(
                    f"{name} has shape {found}; expected {expected} for a matrix {list(shape)} in "
                    f"the {_LAYOUT_NAMES[layout]} layout"
                )
            if part is not None and part.dtype != dtype:
                raise TypeError(f"{name} has type {part.dtype}; expected {dtype}")
            if part is not None and part.device != device:
                raise ValueError(f"{name} is on {part.device}; expected {device}, where data is")
        factor = checked_global_scale(global_scale, shape[:-2], device)
        return self._assign(scheme, layout, shape, parts, factor)

    @classmethod
    def _empty(
        cls: type[Q],
        scheme: Scheme,
        layout: int,
        shape: Sequence[int],
        device: torch.device,
        global_scale: float | Tensor,
    ) -> Q:
        data_shape, scale_shape, zero_shape = cls._part_shapes(scheme, layout, shape)
        data = torch.empty(data_shape, dtype=torch.uint8, device=device)
        scales = data.new_empty(scale_shape, dtype=SCALE_TYPES[scheme[2]]) if scale_shape else None
        zeros = data.new_empty(zero_shape) if zero_shape else None
        return object.__new__(cls)._assign(
            scheme, layout, shape, (data, scales, zeros), global_scale
        )

    @classmethod
    def _from_values(
        cls: type[Q],
        x: Tensor,
        scheme: Scheme,
        layout: int,
        global_scale: GlobalScale | None,
        variant: str | None,
    ) -> Q:
        """Quantises x. With no global scale, the library finds one for each matrix."""
        batch = require("x", x, Tensor).shape[:-2]
        if global_scale is None:
            scale: float | Tensor = x.new_empty(math.prod(batch), dtype=torch.float32)
        else:
            scale = checked_global_scale(global_scale, batch, x.device)
        result = cls._empty(scheme, layout, x.shape, x.device, scale)
        data, scales, tensor, number, facts, zeros = result._operand()
        found, given = (tensor, None) if global_scale is None else (None, tensor)
        (OPERATORS if tracing() else _native).quantize(
            one_batch_dim(x, len(batch)), data, scales, found, given, number, facts, zeros, variant
        )
        return result

    def _operand(self) -> Operand:
        data, scales, zeros, scale = self._data, self._scales, self._zeros, self._global_scale
        if (batch_dims := len(self._shape) - 2) > 1:
            data = one_batch_dim(data, batch_dims)
            scales = None if scales is None else one_batch_dim(scales, batch_dims)
            zeros = None if zeros is None else one_batch_dim(zeros, batch_dims)
        if isinstance(scale, float):
            return data, scales, None, scale, self._facts, zeros
        return data, scales, scale, 1.0, self._facts, zeros

    def _parts(self) -> dict[str, Tensor]:
        parts = zip(_PART_NAMES, (self._data, self._scales, self._zeros), strict=True)
        return {name: x for name, x in parts if x is not None}

    def _like(self: Q, parts: Mapping[str, Tensor], global_scale: GlobalScale) -> Q:
        """A matrix of this scheme, in the plain layout."""
        data = parts["data"]
        given = data, parts.get("scales"), parts.get("zeros")
        matrix = object.__new__(type(self))
        return matrix._assign_checked(self._scheme, PLAIN, plain_shape(data), given, global_scale)

    @property
    def shape(self) -> torch.Size:
        """[..., rows, K], in values."""
        return self._shape

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def layout(self) -> str:
        """One of "plain", "blocked", "prepacked_v1" and "prepacked_v2"."""
        return _LAYOUT_NAMES[self._layout]

    @property
    def data(self) -> Tensor:
        """The codes as uint8; in a prepack, [..., bytes] with the scales among them."""
        return self._data

    @property
    def scales(self) -> Tensor | None:
        """The block scales, as uint8 if they have 8 bits; None in a prepack."""
        return self._scales

    @property
    def global_scale(self) -> float | Tensor:
        """A float, or a one-dimensional fp32 tensor on the matrix's device."""
        return self._global_scale

    @property
    def nbytes(self) -> int:
        """The size of all but the global scales."""
        return sum(x.numel() * x.element_size() for x in self._parts().values())

    def _repack(self: Q, layout: int, variant: str | None = None) -> Q:
        if {layout, self._layout} == {PREPACKED_V1, PREPACKED}:  # these have the same size
            parts = torch.empty_like(self._data, memory_format=torch.contiguous_format), None, None
            result = object.__new__(type(self))
            result._assign(self._scheme, layout, self._shape, parts, self._global_scale)
        else:
            result = self._empty(
                self._scheme, layout, self._shape, self._device, self._global_scale
            )
        x, out = self._operand(), result._operand()
        (OPERATORS if tracing() else _native).repack(
            *x[:2], None, 1.0, *x[4:], *out[:2], None, 1.0, *out[4:], variant
        )
        return result

    def prepack(self: Q, precision: Precision = "exact", *, variant: str | None = None) -> Q:
        """The same values in the order that the kernels read. Every GEMM accepts it, for any M.

        `precision` is the one that should be fastest. Today one layout is fastest for both.
        """
        choose("precision", precision, PRECISIONS)
        return self._repack(PREPACKED, variant)

    def unpack(self: Q, scale_layout: ScaleLayout = "plain", *, variant: str | None = None) -> Q:
        """The same values in checkpoint layout: it undoes `prepack`, bit for bit."""
        return self._repack(self._scale_layout(scale_layout), variant)

    def section(self: Q, rows: slice = slice(None), blocks: slice = slice(None)) -> Q:
        """Some rows, and some scale blocks along K, with the same values in the plain layout."""
        rows, blocks = require("rows", rows, slice), require("blocks", blocks, slice)
        plain = self if self._layout == PLAIN else self.unpack()
        parts = {name: x[..., rows, :] for name, x in plain._parts().items()}
        data, count = parts.pop("data"), parts["scales"].shape[-1]
        size = self._block(self._scheme) // 2 or data.shape[-1]
        start, stop, step = blocks.indices(count)
        if step == 1:
            data = data[..., start * size : stop * size]
        elif count * size == data.shape[-1]:
            data = data.unflatten(-1, (count, size))[..., blocks, :].flatten(-2)
        else:
            raise ValueError(f"blocks is {blocks}; expected a step of 1, since the last is short")
        parts = {name: x[..., blocks] for name, x in parts.items()}
        return self._like({"data": data, **parts}, self._global_scale)

    @classmethod
    def stack(cls: type[Q], matrices: Iterable[Q]) -> Q:
        """Like matrices as [count, ...], in the plain layout. Each keeps its scales."""
        plain = [require("a matrix", x, cls).section() for x in matrices]
        shapes = sorted({tuple(x.shape) for x in plain})
        if len(shapes) != 1:
            raise ValueError(f"matrices has the shapes {shapes}; expected one")
        first = plain[0]
        if other := [x for x in plain if x._scheme != first._scheme]:
            raise ValueError(f"matrices has {first} and {other[0]}; expected one format")
        parts = {name: torch.stack([x._parts()[name] for x in plain]) for name in first._parts()}
        return first._like(parts, torch.cat([global_scales(x) for x in plain]))

    def dequantize(
        self, dtype: torch.dtype = torch.float32, *, variant: str | None = None
    ) -> Tensor:
        """code * (block scale * global scale) in fp32, rounded to fp16, bf16 or fp32."""
        out = torch.empty(self._shape, dtype=dtype, device=self._device)
        (OPERATORS if tracing() else _native).dequantize(
            *self._operand(), one_batch_dim(out, out.dim() - 2), variant
        )
        return out

    def to(self: Q, device: torch.device | str | int, *, non_blocking: bool = False) -> Q:
        """The matrix on `device`, in the same layout: a prepack is the same on every device."""
        target, scale = torch.device(device), self._global_scale
        moved = {name: x.to(target, non_blocking=non_blocking) for name, x in self._parts().items()}
        if isinstance(scale, Tensor):
            scale = scale.to(target, non_blocking=non_blocking)
        parts = moved["data"], moved.get("scales"), moved.get("zeros")
        matrix = object.__new__(type(self))
        return matrix._assign(self._scheme, self._layout, self._shape, parts, scale)

    def state_dict(self) -> dict[str, Tensor]:
        """Tensors for `torch.save` or safetensors, among them the layout's version number."""
        scale = self._global_scale
        if not isinstance(scale, Tensor):
            scale = torch.tensor(scale, dtype=torch.float32, device="cpu")
        tensors = {**self._parts(), "global_scale": scale}
        # A state with no scheme is NVFP4.
        scheme = {"scheme": self._scheme} if any(self._scheme) else {}
        facts = {"layout": self._layout, "shape": self._shape, **scheme}
        return {name: torch.tensor(x, device="cpu") for name, x in facts.items()} | {
            name: x.detach().resolve_neg().contiguous() for name, x in tensors.items()
        }

    @classmethod
    def from_state_dict(cls: type[Q], state: Mapping[str, Tensor]) -> Q:
        """Undoes `state_dict`. A layout or format of a later release raises NotImplementedError."""
        kind = class_of(_stored_scheme(state)) if cls is Quantized else cls
        matrix: Q = object.__new__(kind)  # type: ignore[assignment]
        matrix.__setstate__(state)
        return matrix

    # Unlike a __reduce__ that names a method, these let torch.load's weights_only mode read a
    # matrix once the class is among its safe globals.
    def __getstate__(self) -> dict[str, Tensor]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Tensor]) -> None:
        for key in ("layout", "shape", "data", "global_scale"):
            if key not in state:
                raise ValueError(f"state has no {key!r}; expected the result of state_dict()")
        (layout,), shape = _integers(state, "layout", 0), _integers(state, "shape", 1)
        scheme = _stored_scheme(state)
        if not isinstance(self, kind := class_of(scheme)):
            raise ValueError(f"state holds {kind.__name__}; expected {type(self).__name__}")
        if layout not in self._LAYOUTS:
            known = {number: _LAYOUT_NAMES[number] for number in self._LAYOUTS}
            raise NotImplementedError(
                f"layout is {layout}; Tilefish {_native.version()} reads {known}"
            )
        data = as_bytes("data", state["data"], "float4_e2m1fn_x2")
        scales, zeros = (
            require(key, state[key], Tensor) if key in state else None for key in _PART_NAMES[1:]
        )
        if scales is not None and not any(scheme):
            scales = as_bytes("scales", scales, "float8_e4m3fn")
        stored = require("global_scale", state["global_scale"], Tensor)
        factor = stored if stored.dim() else float(stored)
        self._assign_checked(scheme, layout, shape, (data, scales, zeros), factor)

    def _options(self) -> str:
        return ""

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(shape={list(self._shape)}, {self._options()}"
            f"layout={self.layout!r}, device='{self._device}')"
        )


def class_of(scheme: Sequence[int]) -> type[Quantized]:
    for kind in Quantized.__subclasses__():
        if tuple(scheme) in kind._SCHEMES:
            return kind
    raise NotImplementedError(
        f"scheme is {list(scheme)}, which Tilefish {_native.version()} does not know"
    )


def _stored_scheme(state: Mapping[str, Tensor]) -> Scheme:
    numbers = _integers(state, "scheme", 1) if "scheme" in state else [0] * 4
    class_of(numbers)
    number, block, scale_type, has_zeros = numbers
    return number, block, scale_type, has_zeros


def global_scales(matrix: Quantized) -> Tensor:
    """A copy of the global scales, with one for each matrix."""
    scale = torch.as_tensor(matrix.global_scale, dtype=torch.float32, device=matrix.device)
    count = matrix.shape[:-2].numel()
    if scale.numel() not in (1, count):
        raise ValueError(f"the weight has {scale.numel()} global scales; expected 1 or {count}")
    return scale.reshape(-1).expand(count).clone(memory_format=torch.contiguous_format)
