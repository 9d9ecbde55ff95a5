"""Whole layers of gated experts in bf16, from each token's ids and weights to the combined output.

Humming's two layers have the kernels around them that vLLM gives them, but for the last sum of the
indexed one.
"""

import json
from collections.abc import Iterator
from functools import partial
from statistics import mean
from typing import Any, NamedTuple

import torch
from harness.problem import (
    BF16,
    Call,
    Check,
    Options,
    Problem,
    Row,
    installed,
    overall,
    sample,
    vllm_ops,
    without_variant,
)
from harness.record import OURS
from torch import Tensor

from tilefish.nn import NVFP4Experts

from . import humming
from .weights import checks, gated, shared_weights


class Model(NamedTuple):
    local: int  # the experts on this GPU, which are the first ones
    total: int
    top: int
    hidden: int
    inner: int


MODELS = {
    "moe-qwen3-30b": Model(128, 128, 8, 2048, 768),
    "moe-gptoss-20b": Model(32, 32, 4, 2880, 2880),
    "moe-mixtral": Model(8, 8, 2, 4096, 14336),
    "moe-dsv3-ep8": Model(32, 256, 8, 7168, 2048),
}
TOKENS = (1, 16, 128, 1024, 8192)


class Routing(NamedTuple):
    ids: Tensor  # int32 [tokens, top]
    weights: Tensor  # fp32


def routings(model: Model, tokens: int, zipf: bool, device: torch.device) -> list[Routing]:
    """Several for few tokens, so that the weights in use leave L2. Single tokens share no expert,
    and have their share of local ones. With `zipf` the expert of rank r has odds of 1 / r."""
    local, total, top = model[:3]
    if tokens == 1:
        here = top * local // total
        elsewhere = torch.arange(local, local + top - here, device=device)
        own = torch.randperm(local, device=device).view(-1, here)[:16]
        chosen = [torch.cat([ids, elsewhere])[None] for ids in own]
    else:
        odds = (torch.randperm(total, device=device) + 1.0) ** -float(zipf)
        count = 4 if tokens <= 128 else 1
        chosen = [torch.multinomial(odds.repeat(tokens, 1), top) for _ in range(count)]
    return [Routing(ids.int(), torch.randn(ids.shape, device=device).softmax(-1)) for ids in chosen]


class Layer:
    """Methods make the contenders. A set of inputs is a routing."""

    def __init__(self, model: Model, tokens: int, zipf: bool, device: torch.device) -> None:
        self.model, self.routings = model, routings(model, tokens, zipf, device)
        self.x = torch.randn(tokens, model.hidden, device=device, dtype=BF16)
        self.up = shared_weights((model.local, 2 * model.inner, model.hidden), device)
        self.down = shared_weights((model.local, model.hidden, model.inner), device)
        numbers = torch.arange(model.total, dtype=torch.int32, device=device)
        sharded = model.local < model.total
        self._expert_map = numbers.where(numbers < model.local, -1) if sharded else None

    def check(self, tolerance: float, mxfp4: bool) -> Check:
        rows, (ids, weights) = sample(len(self.x), 48, self.x.device), self.routings[0]

        def reference() -> Tensor:
            up, down = (w.mxfp4[2] if mxfp4 else w.values for w in (self.up, self.down))
            y = gated((self.x[rows] @ up.mT).float()).to(BF16) @ down.mT
            share = weights.new_zeros(len(rows), self.model.total)
            share.scatter_(1, ids[rows].long(), weights[rows])
            return (y.float() * share.T[: self.model.local, :, None]).sum(0)

        return overall(reference, rows, tolerance)

    def work(self) -> tuple[float, float]:
        """The FLOP, and the bytes of the experts in use and of the tokens."""
        local = [ids[ids < self.model.local] for ids, _ in self.routings]
        rows, active = mean(map(len, local)), mean(len(ids.unique()) for ids in local)
        each = 3 * self.model.hidden * self.model.inner
        return 2 * rows * each, active * each * 9 / 16 + 2 * self.x.nbytes

    def ours(self) -> Call:
        gate, up = self.up.kept("halves", lambda: self.up.parts(2))
        layer = self.up.kept(OURS, lambda: NVFP4Experts(gate, up, self.down.nvfp4))
        ids = [ids.long() for ids, _ in self.routings]
        return lambda i: layer(self.x, ids[i], self.routings[i].weights)

    def _ints(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.x.device)

    def _humming(self, bits: int, kind: str) -> tuple[Any, list[humming.Plan], list[Any]]:
        """vLLM's routing operators, and the plans and calls of the two GEMMs."""
        vllm_ops("_C_stable_libtorch", "_C")
        ops, (local, total, top) = vllm_ops("_moe_C_stable_libtorch", "_moe_C"), self.model[:3]
        expected, matrices = -(-len(self.x) * top * local // total), (self.up, self.down)
        plans = [humming.plan(w, bits, expected, kind) for w in matrices]
        gemms = [
            partial(humming.gemm, plan, humming.repacked(w, bits), valid_shape_m=expected)
            for plan, w in zip(plans, matrices, strict=True)
        ]
        return ops, plans, gemms

    def humming_grouped(self, bits: int) -> Call:
        """Sort, scatter, the two GEMMs, and a weighted gather."""
        ops, _, (first, second) = self._humming(bits, "grouped_contiguous")
        x, ints, t, (local, total, top, hidden, _) = self.x, self._ints, len(self.x), self.model
        slots = torch.arange(t * top, dtype=torch.int32, device=x.device).view(t, top)

        def call(i: int) -> Tensor:
            ids, weights = self.routings[i]
            starts, places = ints(local + 1, dtype=torch.int64), ints(t, top)
            scratch = ints(ops.moe_permute_sort_workspace_size(t * top, total), dtype=torch.int8)
            ops.moe_prepare_scatter(
                ids, slots, self._expert_map, total, local, starts, places, scratch, ints(t, top),
                ints(t, top), ints(t, top),
            )  # fmt: skip
            prepared = partial(humming.prepared, bits=bits, num_valid_tokens=starts[-1:])
            rows = first(*prepared(x, layout="scatter", scatter_idx=places), expert_layout=starts)
            rows = second(*prepared(rows, **humming.SILU), expert_layout=starts)
            out = torch.empty_like(x)
            ops.moe_unpermute(
                rows.view(t, top, hidden), weights, places.flatten(), starts, top, out
            )
            return out

        return call

    def humming_indexed(self, bits: int) -> Call:
        """The GEMMs gather and scatter their own rows, by tables in blocks of their tile's size."""
        ops, plans, (first, second) = self._humming(bits, "indexed")
        local, total, top = self.model[:3]
        sizes = [json.loads(plan.tuning_config)["block_shape"][0] for plan in plans]
        slots, weighted_sum = len(self.x) * top, installed("suites.gemm.glue").weighted_sum

        def blocks(ids: Tensor, size: int) -> dict[str, Tensor]:
            room = min(slots + total * (size - 1), slots * size if slots < total else 1 << 30)
            tables = self._ints(room), self._ints(-(-room // size)), self._ints(1)
            ops.moe_align_block_size(ids, total, size, *tables, self._expert_map, None)
            return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))

        def call(i: int) -> Any:
            ids, weights = self.routings[i]
            tables = {size: blocks(ids, size) for size in set(sizes)}
            rows = first(*humming.prepared(self.x, bits), top_k=top, **tables[sizes[0]])
            rows = second(*humming.prepared(rows, bits, **humming.SILU), **tables[sizes[1]])
            return weighted_sum(rows, ids, weights, local)

        return call


def problem(model: Model, tokens: int, zipf: bool, device: torch.device) -> Problem:
    layer = Layer(model, tokens, zipf, device)
    ours = {OURS: without_variant(layer.ours)}
    peers = {
        f"{name}/{kind}": partial(make, bits)
        for bits, name in humming.NAMES.items()
        for kind, make in (("indexed", layer.humming_indexed), ("grouped", layer.humming_grouped))
    }
    own = checks([*ours, *peers], layer.check)
    return Problem(ours, peers, own[OURS], *layer.work(), len(layer.routings), own)


def rows(_: Options) -> Iterator[Row]:
    for name, model in MODELS.items():
        for tokens in TOKENS:
            make = partial(problem, model, tokens, False)
            yield Row(f"{name} M={tokens}", ("uniform routing",), make)
        yield Row(f"{name} M=1024 Zipf", ("skewed routing",), partial(problem, model, 1024, True))
