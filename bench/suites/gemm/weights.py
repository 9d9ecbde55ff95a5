"""One random matrix [N, K], or a stack of experts [E, N, K], in every format."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, TypeVar

import torch
from harness.problem import BF16, FP8, TOLERANCE, Check
from torch import Tensor

import tilefish
from tilefish import NVFP4

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
EIGHT_BIT_TOLERANCE = 0.09
T = TypeVar("T")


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


def checks(names: Iterable[str], check: Callable[[float, bool], Check]) -> dict[str, Check]:
    """By its name, a contender gets FP8's tolerance, and MXFP4's values as its reference."""
    made = cache(check)
    return {n: made(EIGHT_BIT_TOLERANCE if "FP8" in n else TOLERANCE, "MXFP4" in n) for n in names}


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

    def parts(self, count: int) -> list[NVFP4]:
        """Fresh copies of the rows in equal parts: the gate and up matrices, if there are two."""
        pairs = zip(self.codes.chunk(count, -2), self.scales.chunk(count, -2), strict=True)
        fresh = ([t.clone(memory_format=torch.contiguous_format) for t in pair] for pair in pairs)
        return [NVFP4(codes, scales, self.global_scale) for codes, scales in fresh]

    @cached_property
    def values(self) -> Tensor:
        """The NVFP4 values, in bf16."""
        codes, scales = (t.view(-1, *t.shape[-2:]) for t in (self.codes, self.scales))
        matrices = zip(codes, scales, self.global_scale.flatten(), strict=True)
        decoded = [(decode(*parts).float() * scale).to(BF16) for *parts, scale in matrices]
        return torch.stack(decoded).view(self.shape)

    @cached_property
    def mxfp4(self) -> list[Tensor]:
        """Those values rounded again to MXFP4: codes, exponents, and values in bf16."""
        grid, parts = torch.tensor(E2M1, device=self.device), []
        for w in self.values.view(-1, self.n, self.k):
            blocks = w.float().unflatten(1, (-1, 32))
            power = (blocks.abs().amax(-1, True).clamp_min(1e-20) / 6).log2().ceil()
            bounds = (grid[1:] + grid[:-1]) / 2
            size = torch.bucketize(blocks.abs() / power.exp2(), bounds, out_int32=True)
            codes = (size + 8 * (blocks < 0)).to(torch.uint8).flatten(1)
            values = (grid[size] * blocks.sign() * power.exp2()).flatten(1).to(BF16)
            exponents = (power[..., 0] + 127).to(torch.uint8)
            parts.append((codes[:, ::2] | codes[:, 1::2] << 4, exponents, values))
        return [torch.stack(p).view(*self.shape[:-1], -1) for p in zip(*parts, strict=True)]

    @cached_property
    def fp8(self) -> tuple[Tensor, Tensor]:
        """Those values rounded again to FP8, and their one scale."""
        scale = (self.values.max().float() / 256).to(BF16)
        return (self.values / scale).to(FP8), scale.float()


# Consecutive rows share a matrix, or the two of a layer of experts.
shared_weights = lru_cache(maxsize=2)(Weights)
