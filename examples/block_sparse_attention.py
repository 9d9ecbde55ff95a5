"""Block-sparse attention over a long context. Usage: block_sparse_attention.py [cpu | cuda]

Each block of queries keeps its own block of keys, the first one, and the few that its head scores
highest. The lists are made on the device, so nothing waits for the host.
"""

import sys

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import tilefish

TOKENS, HEADS, DIM, BLOCK, KEPT = 2048, 4, 64, 128, 4
BLOCKS = TOKENS // BLOCK

device = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
q, k, v = torch.randn(3, 1, TOKENS, HEADS, DIM, dtype=torch.float16, device=device)

# Scores between the blocks' means, as [batch, heads, query blocks, key blocks].
q_means, k_means = (x.float().unflatten(1, (BLOCKS, BLOCK)).mean(2) for x in (q, k))
scores = torch.einsum("bqhd,bkhd->bhqk", q_means, k_means)
block = torch.arange(BLOCKS, device=device)
scores.masked_fill_(block > block[:, None], -torch.inf)
scores.masked_fill_((block == block[:, None]) | (block == 0), torch.inf)

# A list may be in any order. The first few name later blocks too, which `causal` hides.
indices = scores.topk(KEPT).indices
counts = torch.full(indices.shape[:-1], KEPT, dtype=torch.int32, device=device)
lists = tilefish.KeyBlocks(indices.int(), counts, block=(BLOCK, BLOCK))
out = tilefish.attention(q, k, v, causal=True, key_blocks=lists)

# The same blocks as a dense mask, in PyTorch.
kept = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, indices, True)
mask = kept.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3).tril()
q, k, v = (x.transpose(1, 2).double() for x in (q, k, v))
expected = scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
assert_close(out.double(), expected, rtol=2e-3, atol=2e-3)

read = int(kept.tril().sum()) // HEADS
print(f"{read} of {BLOCKS**2} blocks in each head: the result agrees with PyTorch on {device}")
