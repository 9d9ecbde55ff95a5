"""The four custom kernels on GPU MODE's input tuples, against fp64 on every element."""

import math
from typing import NamedTuple

import pytest
import torch
from gpu_mode import CUSTOM_KERNELS
from suites.gemm.weights import decode, random_nvfp4

UP_TO_ONE_AND_A_HALF = 0xBB


class Operand(NamedTuple):
    data: torch.Tensor  # [rows, K/2, L]
    scales: torch.Tensor  # [rows, K/16, L]
    blocked: torch.Tensor  # [32, 4, rows/128, 4, K/64, L]
    values: torch.Tensor  # fp64 [L, rows, K]


def operand(rows, k, batch, device):
    data, scales = random_nvfp4((batch, rows, k), device, UP_TO_ONE_AND_A_HALF)
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[2] % 4, 0, -rows % 128))
    tiles = padded.view(batch, -1, 4, 32, padded.shape[2] // 4, 4).transpose(2, 4).contiguous()
    return Operand(
        data.view(getattr(torch, "float4_e2m1fn_x2", torch.uint8)).permute(1, 2, 0),
        scales.view(torch.float8_e4m3fn).permute(1, 2, 0),
        tiles.view(torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0),
        decode(data, scales).double(),
    )


def poisoned(m, n, batch, device):
    return torch.full((batch, m, n), math.nan, dtype=torch.float16, device=device).permute(1, 2, 0)


def arguments(*operands):
    return [x[field] for field in range(3) for x in operands]


def check(result, c, expected):
    assert result is c
    torch.testing.assert_close(c.double(), expected.permute(1, 2, 0), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("m, n, k, batch", [(256, 512, 1024, 1), (130, 200, 272, 3)])
def test_dual(device, m, n, k, batch):
    a, b1, b2 = (operand(rows, k, batch, device) for rows in (m, n, n))
    c = poisoned(m, n, batch, device)
    expected = torch.nn.functional.silu(a.values @ b1.values.mT) * (a.values @ b2.values.mT)
    check(CUSTOM_KERNELS["dual"]((*arguments(a, b1, b2), c)), c, expected)


@pytest.mark.parametrize("m, n, k, batch", [(128, 512, 1024, 1), (70, 200, 272, 2)])
def test_gemm(device, m, n, k, batch):
    a, b, c = (
        operand(m, k, batch, device),
        operand(n, k, batch, device),
        poisoned(m, n, batch, device),
    )
    check(CUSTOM_KERNELS["gemm"]((*arguments(a, b), c)), c, a.values @ b.values.mT)


@pytest.mark.parametrize("m, k, batch", [(512, 1024, 1), (200, 272, 4)])
def test_gemv(device, m, k, batch):
    a, b = operand(m, k, batch, device), operand(128, k, batch, device)
    c = poisoned(m, 1, batch, device)
    check(CUSTOM_KERNELS["gemv"]((*arguments(a, b), c)), c, a.values @ b.values[:, :1].mT)


def test_group(device):
    sizes = [(80, 256, 512, 1), (176, 256, 512, 1), (3, 384, 256, 1)]
    pairs = [(operand(m, k, 1, device), operand(n, k, 1, device)) for m, n, k, _ in sizes]
    outputs = [poisoned(m, n, 1, device) for m, n, _, _ in sizes]
    data = (
        [(a.data, b.data, c) for (a, b), c in zip(pairs, outputs, strict=True)],
        [(a.scales.cpu(), b.scales.cpu()) for a, b in pairs],
        [(a.blocked, b.blocked) for a, b in pairs],
        sizes,
    )
    for result, c, (a, b) in zip(CUSTOM_KERNELS["group"](data), outputs, pairs, strict=True):
        check(result, c, a.values @ b.values.mT)
