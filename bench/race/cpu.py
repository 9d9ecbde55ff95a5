"""The CPU back end against PyTorch in fp32, on the same work and threads.

PyTorch's inputs are converted or decoded beforehand; Tilefish converts its own while it is timed.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from . import attention, bsr, nvfp4
from .contest import Contender, Entry, Expected, Job, Options, race, sampled_rows
from .record import OURS, Goal, Row

PYTORCH = "PyTorch fp32"
BAR = 0.5


def race_attention(shape: attention.Shape, options: Options) -> list[Row]:
    inputs, expected = attention.problem(shape, options.device)
    q, k, v = (x.transpose(1, 2).float().contiguous() for x in inputs)

    def peer() -> Tensor:
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=shape.causal, enable_gqa=shape.heads != shape.kv_heads
        ).transpose(1, 2)

    contenders = [
        Contender(OURS, partial(attention.our_calls, shape, inputs), expected),
        Contender(PYTORCH, lambda: [peer], expected),
    ]
    return race(options, contenders, [Entry("", shape.flops, [Goal((PYTORCH,), BAR)])])


def race_dual(m: int, n: int, k: int, options: Options) -> list[Row]:
    weights = nvfp4.Weights((n, k), 2, options.device)
    a = nvfp4.activations((m, k), torch.float16, options.device)
    expected = nvfp4.expect(a, weights, a.dtype)
    a32, stacked = a.float(), torch.cat(weights.decoded).float()

    def peer() -> Tensor:
        gate, up = functional.linear(a32, stacked).chunk(2, dim=1)
        return functional.silu(gate) * up

    contenders = [
        Contender(OURS, partial(nvfp4.prepacked_calls, a, weights), expected),
        Contender(PYTORCH, lambda: [peer], expected),
    ]
    return race(options, contenders, [Entry(nvfp4.FP16, 4.0 * m * n * k, [Goal((PYTORCH,), BAR)])])


def race_bsr(shape: bsr.Shape, options: Options) -> list[Row]:
    """PyTorch gets the faster of its BSR product and a dense one with as many operations."""
    problem = bsr.Problem(shape, options.device)
    sparse, b = problem.sparse.float(), problem.b.float()
    packed = sparse.values().view(shape.side, -1)
    top = b[: packed.shape[1]]
    rows = sampled_rows(shape.side, options.device)
    expected = Expected(packed[rows].double() @ top.double(), rows, 0, torch.float16)
    contenders = [
        Contender(OURS, problem.our_calls, problem.expected),
        Contender(PYTORCH, lambda: [partial(torch.mm, sparse, b)], problem.expected, "BSR"),
        Contender(PYTORCH, lambda: [partial(torch.mm, packed, top)], expected, "equal dense work"),
    ]
    return race(options, contenders, [Entry("", problem.flops, [Goal((PYTORCH,), BAR)])])


def jobs() -> Iterator[Job]:
    for shape in (
        attention.small_shape(8, 512),
        attention.small_shape(16, 1024),
        attention.Shape(1, 1024, 1024, 16, 4, 128, causal=True),
        attention.Shape(4, 1, 4096, 32, 8, 128),
    ):
        yield Job(f"attention, {shape}", partial(race_attention, shape))
    for m in (1, 16, 256):
        yield Job(
            f"dual GEMM, {nvfp4.shape_text(m, 3072, 4096)}", partial(race_dual, m, 3072, 4096)
        )
    for block in (128, 64, 16):
        sparse = bsr.Shape(block, 0.78, "equal", n=2048, side=2048)
        yield Job(f"BSR 2048^3, {sparse}", partial(race_bsr, sparse))
