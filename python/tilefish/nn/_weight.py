"""A module that holds a 4-bit weight only as a prepack, and stores it in the plain layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._checkpoint import FOREIGN_PARTS
from .._nvfp4 import NVFP4, SCHEME
from .._ops import tracing
from .._quantized import PLAIN, PREPACKED, PREPACKED_V1, Quantized, Scheme, class_of, global_scales
from .._torch import require
from ..dialects import MODELOPT
from ._dense import frozen_bias
from ._state import Stored

_ZEROS = "weight_zero_point"


class QuantizedWeight(Stored):
    """One matrix or a stack of them, and perhaps a bias. The state dict has ModelOpt's names."""

    packed: Tensor
    global_scale_bits: Tensor
    bias: nn.Parameter | None

    # For a pickle that has none of these.
    _kind: type[Quantized] = NVFP4
    _scheme: Scheme = SCHEME
    _layout = PREPACKED_V1
    # The last `matrix` and the scales that it views. Making one costs about as much as a launch.
    _kept: tuple[Quantized, Tensor] | None = None

    def __init__(self, weight: Quantized, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight_shape = tuple(require("weight", weight, Quantized).shape)
        self._kind, self._scheme = class_of(weight._scheme), weight._scheme
        self._hold(weight)
        self.register_parameter("bias", frozen_bias(bias, self.weight_shape[:-1], weight.device))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: x for name, x in state.items() if name != "_kept"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._parameters.setdefault("bias", None)

    def _hold(self, weight: Quantized) -> None:
        self.register_buffer("packed", weight.prepack().data, persistent=False)
        self._layout, self._kept = PREPACKED, None
        # As integers, which a cast of the model to 16 bits leaves alone.
        bits = global_scales(weight).view(torch.int32)
        self.register_buffer("global_scale_bits", bits, persistent=False)

    @property
    def matrix(self) -> Quantized:
        """The prepacked weight. It shares the module's memory."""
        if tracing():
            return self._view(self.packed, self.global_scale_bits)
        packed, bits = self._buffers["packed"], self._buffers["global_scale_bits"]
        kept = self._kept
        if kept is None or kept[0]._data is not packed or kept[1] is not bits:
            kept = self._kept = (
                self._view(self.packed, self.global_scale_bits),
                self.global_scale_bits,
            )
        return kept[0]

    def _view(self, packed: Tensor, bits: Tensor) -> Quantized:
        scale, parts = bits.view(torch.float32), (packed, None, None)
        matrix = object.__new__(self._kind)
        return matrix._assign(self._scheme, self._layout, self.weight_shape, parts, scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_bytes(x: Tensor) -> Tensor:
            """Module.type() casts integers too, which would destroy the weight."""
            result = fn(x)
            is_cast = not x.is_floating_point() and result.dtype != x.dtype
            return x.to(result.device) if is_cast else result

        self._kept = None
        return super()._apply(keeping_bytes, recurse)  # type: ignore[no-untyped-call]

    def _stored_names(self, prefix: str) -> tuple[str, ...]:
        return MODELOPT.names(prefix) + (prefix + _ZEROS,) * self._scheme[3]

    def _foreign_names(self, prefix: str) -> tuple[str, ...]:
        own = self._stored_names("")
        return tuple(prefix + part for part in FOREIGN_PARTS if part not in own)

    def _export(self) -> tuple[Tensor, ...]:
        held = self.matrix
        if self.packed.is_meta:
            plain = held._empty(self._scheme, PLAIN, held.shape, held.device, held.global_scale)
        else:
            plain = held.unpack()
        data, scales, *zeros = plain._parts().values()
        scales = scales.view(torch.float8_e4m3fn) if self._kind is NVFP4 else scales
        return data, scales, global_scales(plain).reshape(self.weight_shape[:-2]), *zeros

    def _checked(self, prefix: str, tensors: list[Tensor]) -> Quantized:
        if self._kind is NVFP4:
            return MODELOPT.matrix(dict(zip(MODELOPT.names(prefix), tensors, strict=True)), prefix)
        data, scales, factor, *zeros = tensors
        try:
            if not factor.isfinite().all():
                raise ValueError(f"global_scale is {factor.tolist()}; expected it finite")
            parts = dict(zip(("data", "scales", "zeros"), (data, scales, *zeros), strict=False))
            return self.matrix._like(parts, factor)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{prefix}weight, as {self._kind.__name__}: {error}") from None

    def _import(self, prefix: str, tensors: list[Tensor], assign: bool) -> None:
        weight = self._checked(prefix, tensors)
        if weight.shape != self.weight_shape:
            raise ValueError(
                f"{prefix}weight holds {list(weight.shape)} values; "
                f"expected {list(self.weight_shape)}"
            )
        if assign:
            self._hold(weight)
        elif self.packed.is_meta:
            raise ValueError(f"{prefix}weight is on meta; expected assign=True or to_empty() first")
        else:  # in place and in the same layout, so that a captured graph sees the new values
            bits = global_scales(weight).view(torch.int32)
            self.packed.copy_(weight.to(self.packed.device)._repack(self._layout).data)
            self.global_scale_bits.copy_(bits)

    def extra_repr(self) -> str:
        return f"shape={list(self.weight_shape)}, format={self._kind.format!r}"
