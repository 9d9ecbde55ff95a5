"""One attention call as a server issues it: its shape, its tensors and its reference."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch
from harness.problem import BF16, FP8, TOLERANCE, Check, by_row, sample, set_count
from torch import Tensor

FP8_TOLERANCE = 0.1
BLOCK = 128


@dataclass
class Step:
    name: str
    keys: list[int]  # for each sequence, with the new tokens
    queries: list[int]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    v_dim: int = 0  # 0: as dim
    page: int = 16  # 0: keys are packed end to end
    capacity: int = 0  # the keys that a block table's row can hold; 0: the longest sequence's
    causal: bool = True
    window: int = 0  # with sinks, as in gpt-oss
    dtype: torch.dtype = BF16
    fp8: bool = False  # q, k and v; kernels that take a 16-bit q get the same values widened
    latent: bool = False  # MLA decode: v is the first v_dim columns of k
    mask: Literal["", "padded", "blocks"] = ""
    q_deviation: float = 1
    in_cache: bool = False  # one set of inputs, which stays in L2
    busy_sm: bool = False

    def __post_init__(self) -> None:
        self.batch, self.v_dim = len(self.keys), self.v_dim or self.dim
        self.capacity = self.capacity or max(self.keys)
        self.uniform = len(set(self.queries)) == 1
        self.decode = max(self.queries) == 1
        self.dense = not self.page and self.uniform
        self.scale = self.dim**-0.5

    def nbytes(self) -> int:
        """The keys and values in sight, q and the output, once each."""
        lengths = zip(self.queries, self.keys, strict=True)
        keys = sum(min(k, q + self.window - 1) if self.window else k for q, k in lengths)
        size = 1 if self.fp8 else 2
        cache = keys * self.kv_heads * (self.dim + self.v_dim * (not self.latent)) * size
        return cache + sum(self.queries) * self.heads * (self.dim * size + self.v_dim * 2)


def offsets(counts: list[int]) -> list[int]:
    return [0, *accumulate(counts)]


def kept_blocks(count: int) -> Tensor:
    """The diagonal, the first column, and a tenth of the other blocks."""
    kept = torch.rand(count, count, generator=torch.Generator().manual_seed(0)) < 0.1
    kept[:, 0] = True
    return kept | torch.eye(count, dtype=torch.bool)


class Inputs:
    """`sets` holds copies of packed (q, k, v), which share the lengths and the shuffled pages."""

    def __init__(self, step: Step, device: torch.device) -> None:
        s, self.step, self.device = step, step, device
        self.lengths = self.ints(s.keys)
        self.cu_q, self.cu_k = self.ints(offsets(s.queries)), self.ints(offsets(s.keys))
        self.sinks = torch.randn(s.heads, device=device).to(s.dtype) if s.window else None
        if s.mask == "blocks":
            self.kept = kept_blocks(s.capacity // BLOCK).to(device)
        self.table: Tensor | None = None
        outer: tuple[int, ...] = (sum(s.keys),)
        if s.page:
            self.page_counts = [-(-k // s.page) for k in s.keys]
            self.pages = torch.randperm(sum(self.page_counts), device=device).int()
            width = -(-s.capacity // 256) * 256 // s.page
            self.table = torch.zeros(s.batch, width, dtype=torch.int32, device=device)
            self.table[self._arange(width) < self.ints(self.page_counts)[:, None]] = self.pages
            outer = (len(self.pages), s.page)

        def draw(*shape: int, deviation: float = 1) -> Tensor:
            values = torch.empty(shape, device=device, dtype=s.dtype).normal_(std=deviation)
            return values.to(FP8) if s.fp8 else values

        self.sets, self.outs = [], []
        for _ in range(1 if s.in_cache else set_count(s.nbytes(), device)):
            q = draw(sum(s.queries), s.heads, s.dim, deviation=s.q_deviation)
            k = draw(*outer, s.kv_heads, s.dim)
            v = k[..., : s.v_dim] if s.latent else draw(*outer, s.kv_heads, s.v_dim)
            self.sets.append((q, k, v))
            self.outs.append(torch.empty(len(q), s.heads, s.v_dim, device=device, dtype=s.dtype))

    def ints(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def batched(self, i: int) -> list[Tensor]:
        return [t.unflatten(0, (self.step.batch, -1)) for t in self.sets[i]]

    def wide_queries(self) -> list[Tensor]:
        return [q.to(self.step.dtype) for q, _, _ in self.sets]

    def _visible(self, b: int, query: Tensor) -> Tensor:
        """[queries, keys] for these queries of sequence b."""
        s, query, key = self.step, query[:, None], self._arange(self.step.keys[b])
        position = query + s.keys[b] - s.queries[b]
        seen = key <= position if s.causal else (key >= 0) & (query >= 0)
        if s.window:
            seen &= key > position - s.window
        if s.mask == "padded":
            seen &= key < s.capacity - b * s.capacity // s.batch
        if s.mask == "blocks":
            seen &= self.kept[query // BLOCK, key // BLOCK]
        return seen

    def dense_mask(self) -> Tensor:
        query = self._arange(self.step.queries[0])
        return torch.stack([self._visible(b, query) for b in range(self.step.batch)])[:, None]

    def flop(self) -> int:
        """Only visible keys count."""
        s = self.step
        lengths = zip(s.queries, s.keys, strict=True)
        if s.mask:
            pairs = int(self.dense_mask().sum())
        elif s.causal:
            pairs = sum(min(k - i, s.window or k) for q, k in lengths for i in range(q))
        else:
            pairs = sum(q * k for q, k in lengths)
        return 2 * s.heads * (s.dim + s.v_dim) * pairs

    def check(self) -> Check:
        """Against fp32, on up to 24 queries of every sequence."""
        s, (q, k, v), rows, values = self.step, self.sets[0], [], []
        first_query, first_key = offsets(s.queries), offsets(s.keys)
        for b in range(s.batch):
            query, key = sample(s.queries[b], 24, self.device), self._arange(s.keys[b])
            at: tuple[Tensor, ...] = (key + first_key[b],)
            if self.table is not None:
                at = self.table[b, key // s.page], key % s.page
            rows.append(query + first_query[b])
            grouped = q[rows[-1]].float().unflatten(1, (s.kv_heads, -1))
            logits = torch.einsum("qhgd,khd->hgqk", grouped, k[at].float()) * s.scale
            logits = logits.masked_fill(~self._visible(b, query), -math.inf)
            total = logits.logsumexp(-1, keepdim=True)
            if self.sinks is not None:
                total = total.logaddexp(self.sinks.float().view(s.kv_heads, -1, 1, 1))
            weights = (logits - total).exp()
            values.append(torch.einsum("hgqk,khd->qhgd", weights, v[at].float()).flatten(1))
        return by_row(torch.cat(values), torch.cat(rows), FP8_TOLERANCE if s.fp8 else TOLERANCE)
