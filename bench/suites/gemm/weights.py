"""One random matrix [N, K], or a stack of experts [E, N, K], in every format."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from harness.problem import BF16, FP8, TOLERANCE, Check
from harness.record import OURS
from torch import Tensor

import tilefish
from tilefish import INT4, MXFP4, NVFP4, Quantized

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
EIGHT_BIT_TOLERANCE = 0.09
INT4_GROUP = 128
T = TypeVar("T")


class Form(NamedTuple):
    """A format of weights, and the precision of the products."""

    format: str = "NVFP4"
    precision: Literal["exact", "fp8"] = "exact"

    def named(self, library: str) -> str:
        stored = "" if self.format == "NVFP4" else f" {self.format}"
        return library + stored + (" x FP8" if self.precision == "fp8" else "")


EXACT, NVFP4_FP8, MXFP4_FP8 = Form(), Form("NVFP4", "fp8"), Form("MXFP4", "fp8")


class Stored(NamedTuple):
    codes: Tensor
    scales: Tensor
    values: Tensor  # bf16


def random_nvfp4(
    shape: Sequence[int], device: torch.device, code_mask: int = 0xFF
) -> tuple[Tensor, Tensor]:
    """Codes and block scales for [..., rows, K]: random bits, and scales uniform in [0, 1)."""
    *rows, k = shape
    data = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device) & code_mask
    return data, torch.rand(*rows, k // 16, device=device).to(FP8).view(torch.uint8)


def decode(data: Tensor, scales: Tensor) -> Tensor:
    """The exact values in fp16, before the global scale, by table and not by the library."""
    table = torch.tensor([*E2M1, *(-x for x in E2M1)], dtype=torch.float16, device=data.device)
    codes = torch.stack((data & 15, data >> 4), dim=-1).view(*scales.shape, 16)
    return (table[codes.int()] * scales.view(FP8).half()[..., None]).flatten(-2)


def gated(y: Tensor) -> Tensor:
    """The first half of the columns gates the second."""
    gate, up = y.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def checks(names: Iterable[str], check: Callable[[float, str], Check]) -> dict[str, Check]:
    """By its name, a contender gets FP8's tolerance, and its format's values as its reference."""
    made = cache(check)
    return {
        name: made(
            EIGHT_BIT_TOLERANCE if "FP8" in name else TOLERANCE,
            next((format for format in ("MXFP4", "INT4") if format in name), "NVFP4"),
        )
        for name in names
    }


def _paired(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4


def _to_mxfp4(w: Tensor) -> Stored:
    grid, blocks = torch.tensor(E2M1, device=w.device), w.float().unflatten(1, (-1, 32))
    power = (blocks.abs().amax(-1, True).clamp_min(1e-20) / 6).log2().ceil()
    size = torch.bucketize(blocks.abs() / power.exp2(), (grid[1:] + grid[:-1]) / 2, out_int32=True)
    values = (grid[size] * blocks.sign() * power.exp2()).flatten(1).to(BF16)
    return Stored(_paired(size + 8 * (blocks < 0)), (power[..., 0] + 127).to(torch.uint8), values)


def _to_int4(w: Tensor) -> Stored:
    groups = w.float().unflatten(1, (-1, INT4_GROUP))
    scales = (groups.abs().amax(-1, True).clamp_min(1e-20) / 7.5).to(BF16)
    steps = (groups / scales).round().clamp(-8, 7)
    return Stored(_paired(steps + 8), scales[..., 0], (steps * scales).flatten(1).to(BF16))


class Weights:
    """Normal values, so scaled that products are near 1, and rounded to NVFP4."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.shape, self.device = shape, device
        self.n, self.k = shape[-2:]
        self.experts = shape[0] if len(shape) == 3 else 0
        drawn = torch.empty(shape, device=device, dtype=BF16).normal_(std=self.k**-0.5)
        self.nvfp4 = tilefish.quantize_nvfp4(drawn)
        scales, global_scale = self.nvfp4.scales, self.nvfp4.global_scale
        assert scales is not None and isinstance(global_scale, Tensor)
        self.codes, self.scales, self.global_scale = self.nvfp4.data, scales, global_scale
        self.nbytes = self.codes.nbytes + scales.nbytes
        self._kept: dict[Hashable, Any] = {}

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """A contender's form of these weights, made once for all token counts."""
        if key not in self._kept:
            self._kept[key] = make()
        found: T = self._kept[key]
        return found

    def stored(self, format: str) -> Stored:
        """In another format than NVFP4, the values are rounded again."""

        def rounded() -> Stored:
            convert = {"MXFP4": _to_mxfp4, "INT4": _to_int4}[format]
            parts = zip(*map(convert, self.values.view(-1, self.n, self.k)), strict=True)
            return Stored(*(torch.stack(part).view(*self.shape[:-1], -1) for part in parts))

        if format == "NVFP4":
            return Stored(self.codes, self.scales, self.values)
        return self.kept(("stored", format), rounded)

    def bytes_in(self, format: str) -> float:
        scale_bytes = {"NVFP4": 1 / 16, "MXFP4": 1 / 32, "INT4": 2 / INT4_GROUP}[format]
        return self.codes.numel() * (1 + 2 * scale_bytes)

    def parts(self, count: int, format: str = "NVFP4") -> list[Quantized]:
        """Fresh copies of the rows in equal parts: the gate and up matrices, if there are two."""
        pairs = zip(*(t.chunk(count, -2) for t in self.stored(format)[:2]), strict=True)
        fresh = ([t.clone(memory_format=torch.contiguous_format) for t in pair] for pair in pairs)
        if format == "NVFP4":
            return [NVFP4(codes, scales, self.global_scale) for codes, scales in fresh]
        return [(MXFP4 if format == "MXFP4" else INT4)(codes, scales) for codes, scales in fresh]

    def prepacks(self, count: int, format: str, sets: int = 1) -> list[list[Quantized]]:
        """Sets of those parts. Both precisions share them."""

        def make() -> list[list[Quantized]]:
            parts = self.parts(count, format)
            return [[part.prepack() for part in parts] for _ in range(sets)]

        return self.kept((OURS, count, format, sets), make)

    @cached_property
    def values(self) -> Tensor:
        """The NVFP4 values, in bf16."""
        codes, scales = (t.view(-1, *t.shape[-2:]) for t in (self.codes, self.scales))
        matrices = zip(codes, scales, self.global_scale.flatten(), strict=True)
        decoded = [(decode(*parts).float() * scale).to(BF16) for *parts, scale in matrices]
        return torch.stack(decoded).view(self.shape)

    @cached_property
    def fp8(self) -> tuple[Tensor, Tensor]:
        """Those values rounded again to FP8, and their one scale."""
        scale = (self.values.max().float() / 256).to(BF16)
        return (self.values / scale).to(FP8), scale.float()


# Consecutive rows share a matrix, or the two of a layer of experts.
shared_weights = lru_cache(maxsize=2)(Weights)
