"""NVFP4 matrices: holding, converting and storing them, and the quantiser."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from . import _native
from ._ops import OPERATORS, tracing
from ._torch import choose, require

GlobalScale: TypeAlias = float | Sequence[float] | Tensor
ScaleLayout: TypeAlias = Literal["plain", "blocked"]
# A matrix as a call takes it: data, scales, global scales, global scale, and (layout, rows, K).
Operand: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None, float, tuple[int, ...]]

# tlf_nvfp4_layout. Stored matrices hold these numbers, which never change.
_PLAIN, _BLOCKED, _PREPACKED = 0, 1, 2
_LAYOUT_NAMES = {_PLAIN: "plain", _BLOCKED: "blocked", _PREPACKED: "prepacked_v1"}
_SCALE_LAYOUTS = {"plain": _PLAIN, "blocked": _BLOCKED}


def _bytes(name: str, x: Tensor, typed: str) -> Tensor:
    if require(name, x, Tensor).dtype == torch.uint8:
        return x
    if x.dtype != getattr(torch, typed, None):
        raise TypeError(f"{name} has type {x.dtype}; expected uint8 or {typed}")
    return x.view(torch.uint8)


def _checked_global_scale(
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


def _storage_shapes(
    layout: int, shape: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The shapes of the data and the scales of matrices [..., rows, K]."""
    if len(shape) < 2:
        raise ValueError(f"the matrix has shape {list(shape)}; expected [..., rows, K]")
    *batch, rows, k = shape
    # A tracer cannot follow a call into the library, and the two public layouts need none.
    if layout == _PREPACKED:
        return (*batch, _native.nvfp4_bytes(layout, rows, k)[0]), None
    if k % 16:
        raise ValueError(f"the matrix has K = {k}; expected a multiple of 16")
    tiles = (rows + 127) // 128 * ((k + 63) // 64)
    scales = (*batch, rows, k // 16) if layout == _PLAIN else (*batch, 512 * tiles)
    return (*batch, rows, k // 2), scales


def one_batch_dim(x: Tensor, batch_dims: int) -> Tensor:
    """Joins the leading dimensions of x, since the library knows only one."""
    return x.flatten(0, batch_dims - 1) if batch_dims > 1 else x


class NVFP4:
    """Matrices [..., rows, K] of values e2m1 * block scale * global scale. K is a multiple of 16.

    Args:
        data: uint8 or float4_e2m1fn_x2 [..., rows, K/2]; even k is the low nibble.
        scales: uint8 or float8_e4m3fn. Plain: [..., rows, K/16]. Blocked: cuBLAS's 128 x 4 tiles,
            as [..., bytes] or contiguous in any shape.
        global_scale: multiplies. One number, or one for each matrix in a sequence or tensor. An
            fp32 tensor on data's device is read by each call, not copied.
        scale_layout: "plain" or "blocked". It is never guessed.
    """

    __slots__ = ("_data", "_device", "_facts", "_global_scale", "_layout", "_scales", "_shape")

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        global_scale: GlobalScale = 1.0,
        *,
        scale_layout: ScaleLayout = "plain",
    ) -> None:
        layout = choose("scale_layout", scale_layout, _SCALE_LAYOUTS)
        data = _bytes("data", data, "float4_e2m1fn_x2")
        scales = _bytes("scales", scales, "float8_e4m3fn")
        if data.dim() < 2:
            raise ValueError(f"data has shape {list(data.shape)}; expected [..., rows, K/2]")
        shape = (*data.shape[:-1], 2 * data.shape[-1])
        if layout == _BLOCKED and scales.is_contiguous():
            tiles = _storage_shapes(layout, shape)[1]
            if tiles and scales.numel() == math.prod(tiles):
                scales = scales.view(tiles)
        self._check(layout, shape, data, scales)
        global_scale = _checked_global_scale(global_scale, shape[:-2], data.device)
        self._assign(layout, shape, data, scales, global_scale)

    @staticmethod
    def _check(layout: int, shape: Sequence[int], data: Tensor, scales: Tensor | None) -> None:
        parts = zip(("data", "scales"), (data, scales), _storage_shapes(layout, shape), strict=True)
        for name, part, expected in parts:
            found = None if part is None else tuple(part.shape)
            if found != expected:
                raise ValueError(
                    f"{name} has shape {found}; expected {expected} for a matrix {list(shape)} in "
                    f"the {_LAYOUT_NAMES[layout]} layout"
                )
        if scales is not None and scales.device != data.device:
            raise ValueError(f"scales is on {scales.device}; expected {data.device}, where data is")

    def _assign(
        self,
        layout: int,
        shape: Sequence[int],
        data: Tensor,
        scales: Tensor | None,
        global_scale: float | Tensor,
    ) -> "NVFP4":
        self._layout = layout
        self._shape = torch.Size(shape)
        self._facts = layout, shape[-2], shape[-1]
        self._device = data.device
        self._data = data
        self._scales = scales
        self._global_scale = global_scale
        return self

    @classmethod
    def _empty(
        cls, layout: int, shape: Sequence[int], device: torch.device, global_scale: float | Tensor
    ) -> "NVFP4":
        data_shape, scale_shape = _storage_shapes(layout, shape)
        data = torch.empty(data_shape, dtype=torch.uint8, device=device)
        scales = data.new_empty(scale_shape) if scale_shape else None
        return cls.__new__(cls)._assign(layout, shape, data, scales, global_scale)

    def _operand(self) -> Operand:
        data, scales, shape = self._data, self._scales, self._shape
        if len(shape) > 3:
            data = one_batch_dim(data, len(shape) - 2)
            scales = None if scales is None else one_batch_dim(scales, len(shape) - 2)
        scale, facts = self._global_scale, self._facts
        if isinstance(scale, float):
            return data, scales, None, scale, facts
        return data, scales, scale, 1.0, facts

    @property
    def shape(self) -> torch.Size:
        """[..., rows, K], in values."""
        return self._shape

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def layout(self) -> str:
        """One of "plain", "blocked" and "prepacked_v1"."""
        return _LAYOUT_NAMES[self._layout]

    @property
    def data(self) -> Tensor:
        """The codes as uint8; in a prepack, [..., bytes] with the scales among them."""
        return self._data

    @property
    def scales(self) -> Tensor | None:
        """The block scales as uint8; None in a prepack."""
        return self._scales

    @property
    def global_scale(self) -> float | Tensor:
        """A float, or a one-dimensional fp32 tensor on the matrix's device."""
        return self._global_scale

    @property
    def nbytes(self) -> int:
        """The size of the codes and block scales."""
        return self._data.numel() + (0 if self._scales is None else self._scales.numel())

    def _repack(self, layout: int, variant: str | None) -> "NVFP4":
        result = self._empty(layout, self._shape, self._device, self._global_scale)
        x, out = self._operand(), result._operand()
        _native.nvfp4_repack(*x[:2], None, 1.0, x[4], *out[:2], None, 1.0, out[4], variant)
        return result

    def prepack(self, *, variant: str | None = None) -> "NVFP4":
        """The same values in the order that the kernels read. Every GEMM accepts it, for any M."""
        return self._repack(_PREPACKED, variant)

    def unpack(self, scale_layout: ScaleLayout = "plain", *, variant: str | None = None) -> "NVFP4":
        """The same values in checkpoint layout: it undoes `prepack`, bit for bit."""
        return self._repack(choose("scale_layout", scale_layout, _SCALE_LAYOUTS), variant)

    def section(self, rows: slice = slice(None), blocks: slice = slice(None)) -> "NVFP4":
        """Some rows, and some blocks of 16 along K, with the same values in the plain layout."""
        plain = self if self._layout == _PLAIN else self.unpack()
        assert plain._scales is not None
        data = plain._data.unflatten(-1, (-1, 8))[..., rows, blocks, :].flatten(-2)
        return NVFP4(data, plain._scales[..., rows, blocks], plain._global_scale)

    @staticmethod
    def stack(matrices: Iterable["NVFP4"]) -> "NVFP4":
        """Matrices of one shape as [count, ...], in the plain layout. Each keeps its scales."""
        plain = [require("a matrix", x, NVFP4).section() for x in matrices]
        shapes = sorted({tuple(x.shape) for x in plain})
        if len(shapes) != 1:
            raise ValueError(f"matrices has the shapes {shapes}; expected one")
        data, scales, factors = zip(
            *((x._data, x._scales, global_scales(x)) for x in plain), strict=True
        )
        return NVFP4(torch.stack(data), torch.stack(scales), torch.cat(factors))

    def dequantize(
        self, dtype: torch.dtype = torch.float32, *, variant: str | None = None
    ) -> Tensor:
        """e2m1 * (block scale * global scale) in fp32, rounded to fp16, bf16 or fp32."""
        out = torch.empty(self._shape, dtype=dtype, device=self._device)
        (OPERATORS if tracing() else _native).nvfp4_dequantize(
            *self._operand(), one_batch_dim(out, out.dim() - 2), variant
        )
        return out

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "NVFP4":
        """The matrix on `device`, in the same layout: a prepack is the same on every device."""
        target = torch.device(device)

        def move(x: Tensor) -> Tensor:
            return x.to(target, non_blocking=non_blocking)

        scales, global_scale = self._scales, self._global_scale
        return NVFP4.__new__(NVFP4)._assign(
            self._layout,
            self._shape,
            move(self._data),
            None if scales is None else move(scales),
            move(global_scale) if isinstance(global_scale, Tensor) else global_scale,
        )

    def state_dict(self) -> dict[str, Tensor]:
        """Tensors for `torch.save` or safetensors, among them the layout's version number."""
        scale = self._global_scale
        if not isinstance(scale, Tensor):
            scale = torch.tensor(scale, dtype=torch.float32, device="cpu")
        state = {
            "layout": torch.tensor(self._layout, device="cpu"),
            "shape": torch.tensor(self._shape, device="cpu"),
            "data": self._data.resolve_neg().contiguous(),
            "global_scale": scale.detach().resolve_neg().contiguous(),
        }
        if self._scales is not None:
            state["scales"] = self._scales.resolve_neg().contiguous()
        return state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "NVFP4":
        """Undoes `state_dict`. A layout from a later release raises NotImplementedError."""
        matrix = cls.__new__(cls)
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
            require(key, state[key], Tensor)
        for key, dims in (("layout", 0), ("shape", 1)):
            if state[key].is_floating_point() or state[key].dim() != dims:
                raise ValueError(f"{key} is {state[key]}; expected integers in {dims} dimensions")
        layout = int(state["layout"])
        if layout not in _LAYOUT_NAMES:
            raise NotImplementedError(
                f"layout is {layout}; Tilefish {_native.version()} reads {_LAYOUT_NAMES}"
            )
        shape = state["shape"].tolist()
        data = _bytes("data", state["data"], "float4_e2m1fn_x2")
        scales = _bytes("scales", state["scales"], "float8_e4m3fn") if "scales" in state else None
        self._check(layout, shape, data, scales)
        stored = state["global_scale"]
        global_scale = _checked_global_scale(
            stored if stored.dim() else float(stored), shape[:-2], data.device
        )
        self._assign(layout, shape, data, scales, global_scale)

    def __repr__(self) -> str:
        return f"NVFP4(shape={list(self._shape)}, layout={self.layout!r}, device='{self._device}')"


def global_scales(matrix: NVFP4) -> Tensor:
    """A copy of the global scales, with one for each matrix."""
    scale = torch.as_tensor(matrix.global_scale, dtype=torch.float32, device=matrix.device)
    count = matrix.shape[:-2].numel()
    if scale.numel() not in (1, count):
        raise ValueError(f"the weight has {scale.numel()} global scales; expected 1 or {count}")
    return scale.reshape(-1).expand(count).clone(memory_format=torch.contiguous_format)


def quantize_nvfp4(
    x: Tensor,
    global_scale: GlobalScale | None = None,
    *,
    scale_layout: ScaleLayout = "plain",
    variant: str | None = None,
) -> NVFP4:
    """Quantises fp16, bf16 or fp32 [..., rows, K], with the same bits on every device.

    Without `global_scale`, each matrix gets amax / (6 * 448), found and kept on the device.
    A block that holds NaN or infinity gets a NaN scale.
    """
    layout = choose("scale_layout", scale_layout, _SCALE_LAYOUTS)
    batch = require("x", x, Tensor).shape[:-2]
    if global_scale is None:
        scale: float | Tensor = x.new_empty(math.prod(batch), dtype=torch.float32)
    else:
        scale = _checked_global_scale(global_scale, batch, x.device)
    result = NVFP4._empty(layout, x.shape, x.device, scale)
    x = one_batch_dim(x, len(batch))
    data, scales, tensor, number, facts = result._operand()
    found, given = (tensor, None) if global_scale is None else (None, tensor)
    (OPERATORS if tracing() else _native).nvfp4_quantize(
        x, data, scales, found, given, number, facts, variant
    )
    return result
