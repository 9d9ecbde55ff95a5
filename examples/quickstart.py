"""The three operators, each checked against PyTorch. Usage: quickstart.py [cpu | cuda]"""

import sys

import torch
from torch.nn.functional import scaled_dot_product_attention, silu
from torch.testing import assert_close

import tilefish

device = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# Attention on [batch, seq, heads, dim].
q, k, v = torch.randn(3, 1, 512, 8, 64, dtype=torch.float16, device=device)
out = tilefish.attention(q, k, v, causal=True)

q, k, v = (t.transpose(1, 2).float() for t in (q, k, v))
expected = scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
assert_close(out.float(), expected, rtol=2e-3, atol=2e-3)

# silu(x @ gate.T) * (x @ up.T), on 4-bit weights.
x = torch.randn(256, 1024, dtype=torch.float16, device=device)
weights = torch.randn(2, 2048, 1024, device=device) / 32
gate, up = (tilefish.quantize(w, "nvfp4").prepack() for w in weights)
out = tilefish.gemm(x, gate, b2=up)

expected = silu(x.float() @ gate.dequantize().T) * (x.float() @ up.dequantize().T)
assert_close(out.float(), expected, rtol=1e-3, atol=1e-3)

# A matrix with three quarters of its blocks pruned, times a dense one.
pruned = tilefish.prune_blocks(weights[0].half(), block=128, sparsity=0.75)
out = tilefish.bsr_matmul(tilefish.BlockSparse(pruned, block=128), x.T)

assert_close(out.float(), pruned.float() @ x.T.float(), rtol=1e-3, atol=1e-3)
print(f"attention, NVFP4 and block-sparse GEMM agree with PyTorch on {device}")
