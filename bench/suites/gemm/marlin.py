"""Marlin as vLLM ships it: NVFP4 x bf16."""

from collections.abc import Callable

import torch
from harness.problem import FP8, vllm_ops
from torch import Tensor

from .weights import Weights

E2M1 = 2 | 1 << 8 | 1 << 16 | 1 << 49  # vLLM's number for the type


def _repacked(w: Weights) -> list[Tensor]:
    """Marlin's order is that of mma.sync's fragments, in tiles of 64 rows by 16 of K."""
    codes = torch.stack((w.codes & 15, w.codes >> 4), -1)
    codes = codes.view(w.n // 64, 4, 2, 8, w.k // 16, 2, 4, 2).permute(4, 0, 3, 6, 1, 7, 2, 5)
    codes = (codes[..., 0] | codes[..., 1] << 4).reshape(w.k // 16, -1).contiguous()
    scales = w.scales.view(FP8).half().T.reshape(-1, 8, 8).transpose(1, 2)
    scales = scales.reshape(-1, 2, 2).transpose(1, 2).reshape(w.k // 16, w.n).contiguous()
    scales = ((scales * 128).view(torch.int16) >> 7).to(torch.uint8).view(FP8)
    return [codes.view(torch.int32), scales, w.global_scale * 2.0**119]


def product(x: Tensor, w: Weights, sets: int) -> Callable[[int], Tensor]:
    ops, parts = vllm_ops("_C_stable_libtorch", "_C"), w.kept("Marlin", lambda: _repacked(w))
    ws = w.kept("Marlin's sets", lambda: [[t.clone() for t in parts] for _ in range(sets)])
    locks = torch.zeros(1024, dtype=torch.int32, device=x.device)
    return lambda i: ops.marlin_gemm(
        x, None, ws[i][0], None, ws[i][1], ws[i][2], None, locks, E2M1, len(x), w.n, w.k, False,
        True, False,
    )  # fmt: skip
