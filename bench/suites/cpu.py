"""The CPU back end against PyTorch in fp32, on the same work and threads.

PyTorch's inputs are converted or decoded beforehand; Tilefish converts its own while it is timed.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from harness.problem import FP16, Call, Options, Peers, Problem, Row
from harness.record import OURS
from torch.nn import functional

from .attention import rows as attention
from .attention.step import Inputs
from .gemm.linear import Linear
from .sparse import rows as sparse

PYTORCH = "PyTorch fp32"


def sdpa(x: Inputs) -> Peers:
    q, k, v = (t.transpose(1, 2).float().contiguous() for t in x.batched(0))
    causal, gqa = x.step.causal and not x.step.decode, x.step.heads != x.step.kv_heads
    attend = partial(functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=gqa)
    return {PYTORCH: lambda: lambda _: attend(q, k, v).transpose(1, 2)}


def dual(m: int, n: int, k: int, device: torch.device) -> Problem:
    linear = Linear(m, n, k, True, device, FP16)
    return linear.problem({OURS: linear.ours}, {PYTORCH: partial(linear.cublas, torch.float32)})


def block_sparse(shape: sparse.Shape, device: torch.device) -> Problem:
    """PyTorch gets its BSR product, and a dense one with as many operations."""
    product = sparse.Product(shape, device)
    a, b = product.a.sparse.float(), product.b.float()
    packed = a.values().view(shape.m, -1)
    top, equal_work = b[: packed.shape[1]], f"{PYTORCH}/equal dense work"

    def bsr() -> Call:
        return lambda _: torch.mm(a, b)

    peers: Peers = {f"{PYTORCH}/BSR": bsr, equal_work: partial(sparse.dense, packed, top, 1)}
    return replace(product.problem(peers), own_checks={equal_work: sparse.check(packed, top)})


def rows(_: Options) -> Iterator[Row]:
    for step in (
        attention.small(8, 512),
        attention.small(16, 1024),
        attention.dense(1, 1024, 16, 4, 128, True, "{}"),
        attention.decode("decode 4x4k", [4096] * 4, page=0),
    ):
        yield Row(f"attention, {step.name}", ("attention",), partial(attention.problem, step, sdpa))
    for m in (1, 16, 256):
        yield Row(f"dual GEMM, M {m}, N 3072, K 4096", ("dual GEMM",), partial(dual, m, 3072, 4096))
    for block in (128, 64, 16):
        shape = sparse.Shape(block, 0.78, "equal", 2048, 2048, 2048)
        yield Row(f"BSR, {shape}", ("block-sparse",), partial(block_sparse, shape))
