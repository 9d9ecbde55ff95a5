"""Each operator on shapes that Hypothesis draws."""

import pytest
import torch

from reference import (
    assert_product,
    block_sparse,
    check_attention,
    check_bsr,
    gated,
    product,
    qkv,
    randn,
    random_nvfp4,
)
from tilefish import BlockSparse, nvfp4_dual_gemm, nvfp4_gemm

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies

SEEDED = hypothesis.settings(
    max_examples=30,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(hypothesis.HealthCheck),
)
F16 = torch.float16


@SEEDED
@given(
    batch=st.integers(1, 3),
    seq_q=st.integers(1, 200),
    seq_k=st.integers(1, 400),
    kv_heads=st.integers(1, 3),
    ratio=st.integers(1, 5),
    dim=st.integers(1, 32).map(lambda n: 8 * n),
    causal=st.booleans(),
    left=st.just(-1) | st.integers(0, 300),
)
def test_attention(device, batch, seq_q, seq_k, kv_heads, ratio, dim, causal, left):
    torch.manual_seed(0)
    inputs = qkv(device, F16, batch, seq_q, seq_k, kv_heads * ratio, kv_heads, dim)
    check_attention(*inputs, causal=causal, window=(left, -1))


@SEEDED
@given(
    m=st.integers(0, 300),
    n=st.integers(1, 300),
    k=st.integers(1, 40).map(lambda blocks: 16 * blocks),
    layout=st.sampled_from(["plain", "blocked", "prepacked"]),
)
def test_nvfp4_gemms(device, m, n, k, layout):
    torch.manual_seed(0)
    a = randn(device, F16, m, k)
    (b1, w1), (b2, w2) = (random_nvfp4(device, n, k, layout=layout) for _ in range(2))
    assert_product(nvfp4_gemm(a, b1), *product(a, w1))
    assert_product(nvfp4_dual_gemm(a, b1, b2), *gated(a, w1, w2))


@SEEDED
@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    block=st.tuples(st.integers(1, 130), st.integers(1, 130)),
    n=st.integers(0, 300),
    sparse_input=st.booleans(),
)
def test_bsr_matmul(device, shape, block, n, sparse_input):
    torch.manual_seed(0)
    dense = block_sparse("cpu", F16, *shape, block)
    a = BlockSparse(dense.to_sparse_csr() if sparse_input else dense, block, device=device)
    check_bsr(a, dense, n)
