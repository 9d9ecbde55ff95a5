"""MXFP4 and INT4 matrices, and the quantiser for every format. Pickles name this module."""

from collections.abc import Callable
from itertools import product
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from ._nvfp4 import NVFP4, quantize_nvfp4
from ._quantized import PLAIN, SCALE_TYPES, GlobalScale, Quantized, Scheme, as_bytes, plain_shape
from ._torch import HALF_TYPES, choose, require

Format: TypeAlias = Literal["nvfp4", "mxfp4", "int4"]

_MXFP4 = (1, 0, 0, 0)
_GROUP_SIZES = (32, 64, 128)


class MXFP4(Quantized):
    """Matrices [..., rows, K] of values e2m1 * 2^(scale - 127). K is a multiple of 32.

    Args:
        data: uint8 or float4_e2m1fn_x2 [..., rows, K/2]; even k is the low nibble.
        scales: uint8 or float8_e8m0fnu [..., rows, K/32]. 255 is NaN.
    """

    format = "mxfp4"
    _SCHEMES = (_MXFP4,)
    _K_STEP = 32

    def __init__(self, data: Tensor, scales: Tensor, global_scale: GlobalScale = 1.0) -> None:
        data = as_bytes("data", data, "float4_e2m1fn_x2")
        parts = data, as_bytes("scales", scales, "float8_e8m0fnu"), None
        self._assign_checked(_MXFP4, PLAIN, plain_shape(data), parts, global_scale)


def _int4_scheme(group_size: int | None, scale_dtype: torch.dtype, has_zeros: bool) -> Scheme:
    if group_size is not None and group_size not in _GROUP_SIZES:
        raise ValueError(f"group_size is {group_size!r}; expected 32, 64, 128, or None for a row")
    if scale_dtype not in HALF_TYPES:
        raise TypeError(f"the scales have type {scale_dtype}; expected float16 or bfloat16")
    return 2, int(group_size or 0), 1 if scale_dtype == torch.float16 else 2, 1 if has_zeros else 0


class INT4(Quantized):
    """Matrices [..., rows, K] of values (code - zero) * scale. K is a multiple of 16.

    Args:
        data: uint8 [..., rows, K/2], of codes from 0 to 15; even k is the low nibble.
        scales: fp16 or bf16 [..., rows, groups]. The last group may be short.
        zeros: uint8 [..., rows, groups], from 0 to 15. Without them, every zero is 8.
        group_size: 32, 64 or 128, or None for a whole row.
    """

    format = "int4"
    _SCHEMES = tuple(product((2,), (0, *_GROUP_SIZES), (1, 2), (0, 1)))

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        global_scale: GlobalScale = 1.0,
        *,
        zeros: Tensor | None = None,
        group_size: int | None = 128,
    ) -> None:
        data = as_bytes("data", data)
        scheme = _int4_scheme(
            group_size, require("scales", scales, Tensor).dtype, zeros is not None
        )
        parts = data, scales, None if zeros is None else as_bytes("zeros", zeros)
        self._assign_checked(scheme, PLAIN, plain_shape(data), parts, global_scale)

    @classmethod
    def _block(cls, scheme: Scheme) -> int:
        return scheme[1]

    @property
    def group_size(self) -> int | None:
        return self._scheme[1] or None

    @property
    def zeros(self) -> Tensor | None:
        """The zero points; None if there are none, and in a prepack."""
        return self._zeros

    def _options(self) -> str:
        return (
            f"group_size={self.group_size}, scale_dtype={SCALE_TYPES[self._scheme[2]]}, "
            f"zero_points={bool(self._scheme[3])}, "
        )


def _quantize_mxfp4(
    x: Tensor, *, global_scale: GlobalScale = 1.0, variant: str | None = None
) -> MXFP4:
    return MXFP4._from_values(x, _MXFP4, PLAIN, global_scale, variant)


def _quantize_int4(
    x: Tensor,
    *,
    group_size: int | None = 128,
    zero_points: bool = False,
    scale_dtype: torch.dtype | None = None,
    global_scale: GlobalScale = 1.0,
    variant: str | None = None,
) -> INT4:
    if scale_dtype is None:
        scale_dtype = x.dtype if require("x", x, Tensor).dtype in HALF_TYPES else torch.float16
    scheme = _int4_scheme(group_size, scale_dtype, zero_points)
    return INT4._from_values(x, scheme, PLAIN, global_scale, variant)


CLASSES: dict[str, type[Quantized]] = {"nvfp4": NVFP4, "mxfp4": MXFP4, "int4": INT4}
_QUANTIZERS: dict[str, Callable[..., Quantized]] = {
    "nvfp4": quantize_nvfp4,
    "mxfp4": _quantize_mxfp4,
    "int4": _quantize_int4,
}


def quantize(x: Tensor, format: Format, **options: Any) -> Quantized:
    """Rounds fp16, bf16 or fp32 [..., rows, K] to 4 bits, with the same bits on every device.

    A block that holds NaN or infinity gets a NaN scale.

    Options:
        global_scale: divides x first. By default NVFP4 finds one for each matrix; otherwise 1.
        scale_layout: for NVFP4, "plain" or "blocked".
        group_size: for INT4, 32, 64, 128 (the default), or None for a whole row.
        zero_points: for INT4, whether each group gets one. By default the codes are symmetric.
        scale_dtype: for INT4, fp16 or bf16. By default x's type, or fp16 for fp32.
    """
    return choose("format", format, _QUANTIZERS)(x, **options)
