"""NVFP4 matrices and their quantiser. Pickles name this module."""

import math

from torch import Tensor

from ._quantized import (
    BLOCKED,
    PLAIN,
    PREPACKED,
    PREPACKED_V1,
    GlobalScale,
    Quantized,
    ScaleLayout,
    as_bytes,
    plain_shape,
)

SCHEME = (0, 0, 0, 0)


class NVFP4(Quantized):
    """Matrices [..., rows, K] of values e2m1 * block scale * global scale. K is a multiple of 16.

    Args:
        data: uint8 or float4_e2m1fn_x2 [..., rows, K/2]; even k is the low nibble.
        scales: uint8 or float8_e4m3fn. Plain: [..., rows, K/16]. Blocked: cuBLAS's 128 x 4 tiles,
            as [..., bytes] or contiguous in any shape.
        scale_layout: "plain" or "blocked". It is never guessed.
    """

    format = "nvfp4"
    _SCHEMES = (SCHEME,)
    _LAYOUTS = (PLAIN, BLOCKED, PREPACKED_V1, PREPACKED)

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        global_scale: GlobalScale = 1.0,
        *,
        scale_layout: ScaleLayout = "plain",
    ) -> None:
        layout = self._scale_layout(scale_layout)
        data = as_bytes("data", data, "float4_e2m1fn_x2")
        scales = as_bytes("scales", scales, "float8_e4m3fn")
        shape = plain_shape(data)
        if layout == BLOCKED and scales.is_contiguous():
            tiles = self._part_shapes(SCHEME, layout, shape)[1]
            if tiles and scales.numel() == math.prod(tiles):
                scales = scales.view(tiles)
        self._assign_checked(SCHEME, layout, shape, (data, scales, None), global_scale)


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
    return NVFP4._from_values(x, SCHEME, NVFP4._scale_layout(scale_layout), global_scale, variant)
