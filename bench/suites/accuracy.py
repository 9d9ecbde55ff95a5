"""Tilefish's error against fp64 on every element, at full sizes, with tight tolerances."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from harness.problem import FP16, Call, Check, Options, Problem, Row
from harness.record import OURS
from torch import Tensor

import tilefish

from .gemm.nvfp4 import DUAL_SHAPES, FORMS
from .gemm.weights import decode, gated, random_nvfp4

TRIALS = 100
UP_TO_ONE_AND_A_HALF = 0xBB  # clears the top exponent bit of both codes


def exact_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """In fp64, on [batch, seq, heads, dim]; `visible` is [queries, keys]."""
    grouped = q.double().unflatten(2, (k.shape[2], -1))
    logits = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k.double()) / math.sqrt(q.shape[-1])
    if visible is not None:
        logits = logits.masked_fill(~visible, -math.inf)
    return torch.einsum("bhgqk,bkhd->bqhgd", logits.softmax(-1), v.double()).flatten(2, 3)


def attention(heads: int, tokens: int, device: torch.device) -> Problem:
    """The largest absolute error in many calls on standard normal inputs."""
    trials = torch.randn(TRIALS, 3, 1, tokens, heads, 64, dtype=FP16, device=device)

    def ours(variant: str | None) -> Call:
        return lambda _: torch.stack([tilefish.attention(*qkv, variant=variant) for qkv in trials])

    def error(outputs: Tensor) -> float:
        pairs = zip(outputs, trials, strict=True)
        return max(float((out - exact_attention(*qkv)).abs().max()) for out, qkv in pairs)

    flop = 4 * TRIALS * heads * 64 * tokens**2
    return Problem({OURS: ours}, {}, Check(error, 2e-3), flop, trials.nbytes * 4 / 3)


def dual(form: str, m: int, n: int, k: int, device: torch.device) -> Problem:
    """The largest error / (1 + |value|) on GPU MODE's inputs: codes to 1.5, scales in [0, 1)."""
    parts = [random_nvfp4((count, k), device, UP_TO_ONE_AND_A_HALF) for count in (m, n, n)]
    x, *matrices = (decode(*part) for part in parts)
    want = gated(x.double() @ torch.cat(matrices).double().T)
    a, b1, b2 = (tilefish.NVFP4(*part) for part in parts)
    left, b1, b2 = (x, b1.prepack(), b2.prepack()) if form == "fp16" else (a, b1, b2)

    def ours(variant: str | None) -> Call:
        return lambda _: tilefish.gemm(left, b1, b2=b2, variant=variant)

    check = Check(lambda out: float(((out - want).abs() / (1 + want.abs())).max()), 1e-3)
    return Problem({OURS: ours}, {}, check, 4 * m * n * k, 2 * b1.nbytes + 2 * m * (k + n))


def rows(_: Options) -> Iterator[Row]:
    for heads, tokens in ((8, 512), (16, 1024)):
        name = f"attention, 1x{tokens} h{heads}/{heads} d64 fp16, {TRIALS} calls"
        yield Row(name, ("attention",), partial(attention, heads, tokens))
    for m, n, k in DUAL_SHAPES:
        for form in FORMS[1:]:
            name = f"dual GEMM, M {m}, N {n}, K {k}, {form}"
            yield Row(name, ("dual GEMM",), partial(dual, form, m, n, k))
