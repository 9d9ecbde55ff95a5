"""The steps that a server issues: ragged batches over one paged cache, under one graph."""

import random
from itertools import accumulate

import pytest
import torch

import reference as ref
import tilefish
from reference import NAN, assert_attention, ints, qkv, randn

SEQUENCES, TOKENS, CAPACITY = 12, 400, 3072

# Each sequence's queries. Those that are left out have none, and no keys.
STEPS = {
    "decode": [1] * SEQUENCES,
    "speculative": [4] * 7,
    "mixed": [1, 1, 300, 1, 0, 1, 40, 1],
    "one prompt": [TOKENS],
    "nothing": [],
}


class Server:
    def __init__(self, device, page):
        self.device, self.draw = device, random.Random(page)
        _, self.k, self.v = qkv(device, torch.bfloat16, SEQUENCES, 1, CAPACITY, dim=128)
        *self.cache, self.table = ref.paged(self.k, self.v, page)
        self.q = randn(device, torch.bfloat16, TOKENS, 8, 128)
        self.starts = ints(device, [0] * (SEQUENCES + 1))
        self.lengths = ints(device, [0] * SEQUENCES)

    def load(self, queries):
        self.queries = queries + [0] * (SEQUENCES - len(queries))
        keys = [n and max(n, int(CAPACITY ** self.draw.uniform(0.5, 1))) for n in self.queries]
        self.starts.copy_(ints(self.device, [0, *accumulate(self.queries)]))
        self.lengths.copy_(ints(self.device, keys))

    def step(self):
        return tilefish.attention_varlen(
            self.q, *self.cache, self.starts, None, TOKENS, CAPACITY,
            causal=True, kv_lengths=self.lengths, block_table=self.table,
        )  # fmt: skip

    def check(self, out):
        for b, (count, end) in enumerate(zip(self.queries, accumulate(self.queries), strict=True)):
            rows, keys = slice(end - count, end), slice(int(self.lengths[b]))
            if count:
                k, v = self.k[None, b, keys], self.v[None, b, keys]
                want, _ = ref.attention(self.q[None, rows], k, v, causal=True)
                assert_attention(out[rows], want[0])
        assert (out[sum(self.queries) :] == 0).all()


@pytest.mark.parametrize("page", [1, 16])
def test_each_kind_of_step(device, page):
    server = Server(device, page)
    for queries in STEPS.values():
        server.load(queries)
        server.check(server.step())


@pytest.mark.cuda
@pytest.mark.parametrize("page", [1, 16])
def test_one_graph_serves_every_step_with_the_same_bits_beside_other_work(page):
    server, graph, other = Server("cuda", page), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        out = server.step()
    for queries in STEPS.values():
        server.load(queries)
        out.fill_(NAN)
        graph.replay()
        server.check(out)
        with torch.cuda.stream(other):
            torch.cuda._sleep(2_000_000)
        assert torch.equal(server.step(), out)
