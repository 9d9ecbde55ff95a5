"""Accuracy against fp64 on every element, at the benchmark's full sizes."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import tilefish

from . import attention, nvfp4
from .contest import Job, Options
from .record import Row, rounded

ATTENTION_LIMIT = 2e-3
DUAL_TOLERANCE = 1e-3
_UP_TO_ONE_AND_A_HALF = 0xBB  # clears the top exponent bit of both codes


def _row(form: str, condition: str, unit: str, errors: Tensor, limit: float) -> Row:
    worst, passed = float(errors.max()), int((errors < limit).sum())
    return {
        "form": form,
        "condition": condition,
        "worst": rounded(worst) if math.isfinite(worst) else None,
        "limit": limit,
        "passed": passed,
        "of": errors.numel(),
        "unit": unit,
        "accurate": passed == errors.numel(),
    }


def attention_trials(shape: attention.Shape, trials: int, options: Options) -> list[Row]:
    errors = []
    for _ in range(trials):
        qkv = shape.inputs(options.device)
        errors.append((tilefish.attention(*qkv) - attention.reference(*qkv)).abs().max())
    return [_row("standard normal", "abs error", "trials", torch.stack(errors), ATTENTION_LIMIT)]


def dual_elements(shape: Sequence[int], options: Options) -> list[Row]:
    """On GPU MODE's inputs: magnitudes up to 1.5, and scales uniform in [0, 1)."""
    m, n, k = shape
    parts = [
        nvfp4.random_nvfp4((rows, k), options.device, _UP_TO_ONE_AND_A_HALF) for rows in (m, n, n)
    ]
    decoded_a, *decoded_b = (nvfp4.decode(*part) for part in parts)
    expected = nvfp4.reference(decoded_a, decoded_b)
    a, b1, b2 = (tilefish.NVFP4(*part) for part in parts)
    outputs = {
        nvfp4.FP16: tilefish.nvfp4_dual_gemm(decoded_a, b1.prepack(), b2.prepack()),
        nvfp4.RAW: tilefish.nvfp4_dual_gemm(a, b1, b2),
    }
    errors = {form: (out - expected).abs() / (1 + expected.abs()) for form, out in outputs.items()}
    return [
        _row(form, "abs error / (1 + abs value)", "elements", error, DUAL_TOLERANCE)
        for form, error in errors.items()
    ]


def jobs() -> Iterator[Job]:
    for shape in (attention.small_shape(8, 512), attention.small_shape(16, 1024)):
        yield Job(f"attention, {shape}", partial(attention_trials, shape, 100))
    for sizes in nvfp4.MAIN_SHAPES:
        yield Job(f"dual GEMM, {nvfp4.shape_text(*sizes)}", partial(dual_elements, sizes))
