"""Whole layers of gated experts in bf16, from each token's ids and weights to the combined output.

Humming's two layers have the kernels around them that vLLM gives them, but for the last sum of the
indexed one.
"""

import json
from collections.abc import Iterator
from functools import partial
from itertools import product
from statistics import mean
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from harness.problem import (
    BF16,
    Call,
    Check,
    Job,
    Options,
    Ours,
    Peers,
    Problem,
    Row,
    installed,
    overall,
    sample,
    vllm_ops,
)
from harness.record import OURS, TWO_GEMMS
from torch import Tensor

import tilefish

from . import humming
from .weights import EXACT, MXFP4_FP8, NVFP4_FP8, Form, checks, gated, shared_weights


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
FORMATS = {"moe-gptoss-20b": "MXFP4", "moe-qwen3-30b": "INT4"}  # each gets a row in that format
OTHER_MODELS = {
    "moe-qwen3-next": Model(512, 512, 10, 2048, 512),
    "moe-dsv2-lite": Model(64, 64, 6, 2048, 1408),
    "moe-qwen3-235b-ep4": Model(32, 128, 8, 4096, 1536),
}
OTHER_TOKENS = (1, 37, 333, 3001)

# With "Zipf" the expert of rank r has odds of 1 / r. With "half", one expert takes half the slots.
Skew: TypeAlias = Literal["uniform", "Zipf", "half"]
SKEWS: tuple[Skew, ...] = ("Zipf", "half")
SKEWED_TOKENS = (128, 1024)


class Routing(NamedTuple):
    ids: Tensor  # int32 [tokens, top]
    weights: Tensor  # fp32


def routings(model: Model, tokens: int, skew: Skew, device: torch.device) -> list[Routing]:
    """Several for few tokens, so that the weights in use leave L2. Single tokens share no expert,
    and have their share of local ones."""
    local, total, top = model[:3]
    if tokens == 1:
        here = top * local // total
        elsewhere = torch.arange(local, local + top - here, device=device)
        own = torch.randperm(local, device=device).unfold(0, here, here)[:16]
        chosen = [torch.cat([ids, elsewhere])[None] for ids in own]
    else:
        odds = (torch.randperm(total, device=device) + 1.0) ** -float(skew == "Zipf")
        if skew == "half":
            odds[0] = 0
        count = 4 if tokens <= 128 else 1
        chosen = [torch.multinomial(odds.repeat(tokens, 1), top) for _ in range(count)]
    if skew == "half":
        for ids in chosen:
            ids[:, : top // 2] = 0
    return [Routing(ids.int(), torch.randn(ids.shape, device=device).softmax(-1)) for ids in chosen]


def _humming_kernels(model: Model, tokens: int, form: Form, kind: str) -> list[humming.Kernel]:
    expected = -(-tokens * model.top * model.local // model.total)
    shapes = (2 * model.inner, model.hidden), (model.hidden, model.inner)
    return [humming.Kernel(n, k, model.local, form, expected, kind) for n, k in shapes]


def compiles(model: Model, tokens: int, *forms: Form) -> list[Job]:
    jobs: list[Job] = []
    for form in forms:
        jobs += [humming.Preparation(model.hidden, form, top=top) for top in (0, model.top)]
        jobs += [humming.Preparation(2 * model.inner, form, gated=True)]
        for kind in ("indexed", "grouped_contiguous"):
            jobs += _humming_kernels(model, tokens, form, kind)
    return jobs


class Layer:
    """Methods make the contenders. A set of inputs is a routing."""

    def __init__(self, model: Model, tokens: int, skew: Skew, device: torch.device) -> None:
        self.model, self.routings = model, routings(model, tokens, skew, device)
        self.x = torch.randn(tokens, model.hidden, device=device, dtype=BF16)
        self.up = shared_weights((model.local, 2 * model.inner, model.hidden), device)
        self.down = shared_weights((model.local, model.hidden, model.inner), device)
        numbers = torch.arange(model.total, dtype=torch.int32, device=device)
        sharded = model.local < model.total
        self._expert_map = numbers.where(numbers < model.local, -1) if sharded else None

    def check(self, tolerance: float, format: str) -> Check:
        rows, (ids, weights) = sample(len(self.x), 48, self.x.device), self.routings[0]

        def reference() -> Tensor:
            up, down = (w.stored(format).values for w in (self.up, self.down))
            y = gated((self.x[rows] @ up.mT).float()).to(BF16) @ down.mT
            share = weights.new_zeros(len(rows), self.model.total)
            share.scatter_add_(1, ids[rows].long(), weights[rows])
            return (y.float() * share.T[: self.model.local, :, None]).sum(0)

        return overall(reference, rows, tolerance)

    def work(self, format: str) -> tuple[float, float]:
        """The FLOP, and the bytes of the experts in use and of the tokens."""
        local = [ids[ids < self.model.local] for ids, _ in self.routings]
        rows, active = mean(map(len, local)), mean(len(ids.unique()) for ids in local)
        each = 3 * self.model.hidden * self.model.inner
        stored = (self.up.bytes_in(format) + self.down.bytes_in(format)) / self.model.local
        return 2 * rows * each, active * stored + 2 * self.x.nbytes

    def problem(self, ours: Ours, peers: Peers, format: str = "NVFP4") -> Problem:
        own = checks([*ours, *peers], self.check)
        if TWO_GEMMS in own:
            whole = own[TWO_GEMMS]
            own[TWO_GEMMS] = whole._replace(error=lambda rows: whole.error(self._combined(rows)))
        first = own[next(iter(ours))]
        return Problem(ours, peers, first, *self.work(format), len(self.routings), own)

    def _prepacks(self, format: str) -> list[tilefish.Quantized]:
        return self.up.prepacks(2, format)[0] + self.down.prepacks(1, format)[0]

    def ours(self, variant: str | None, form: Form = EXACT) -> Call:
        gate, up, down = self._prepacks(form.format)
        return lambda i: tilefish.moe(
            self.x, *self.routings[i], gate, up, down, total_experts=self.model.total,
            precision=form.precision, variant=variant,
        )  # fmt: skip

    def _sorted(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The local slots in the order of their experts, and where each expert's end."""
        counts = ids.flatten().bincount(minlength=self.model.total)[: self.model.local]
        ends = counts.cumsum(0, dtype=torch.int32)
        return ids.flatten().argsort(stable=True)[: int(ends[-1])], ends

    def two_gemms(self) -> Call:
        """Our products alone, on rows that are already sorted, and with no sum after them."""
        gate, up, down = self._prepacks("NVFP4")
        orders = (self._sorted(ids) for ids, _ in self.routings)
        inputs = [(self.x[slots // self.model.top], ends) for slots, ends in orders]

        def call(i: int) -> Tensor:
            rows, ends = inputs[i]
            return tilefish.gemm(tilefish.gemm(rows, gate, b2=up, ends=ends), down, ends=ends)

        return call

    def _combined(self, rows: Tensor) -> Tensor:
        ids, weights = self.routings[0]
        slots, total = self._sorted(ids)[0], torch.zeros_like(self.x, dtype=torch.float32)
        return total.index_add_(0, slots // self.model.top, rows * weights.flatten()[slots, None])

    def _ints(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.x.device)

    def _humming(self, form: Form, kind: str) -> tuple[Any, list[humming.Plan], list[Any]]:
        """vLLM's routing operators, and the plans and calls of the two GEMMs."""
        vllm_ops("_C_stable_libtorch", "_C")
        ops = vllm_ops("_moe_C_stable_libtorch", "_moe_C")
        kernels = _humming_kernels(self.model, len(self.x), form, kind)
        plans = [kernel.plan() for kernel in kernels]
        gemms = [
            partial(humming.gemm, plan, humming.repacked(w, form), valid_shape_m=kernels[0].m)
            for plan, w in zip(plans, (self.up, self.down), strict=True)
        ]
        return ops, plans, gemms

    def humming_grouped(self, form: Form) -> Call:
        """Sort, scatter, the two GEMMs, and a weighted gather."""
        ops, _, (first, second) = self._humming(form, "grouped_contiguous")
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
            prepared = partial(humming.prepared, form=form, num_valid_tokens=starts[-1:])
            rows = first(*prepared(x, layout="scatter", scatter_idx=places), expert_layout=starts)
            rows = second(*prepared(rows, **humming.SILU), expert_layout=starts)
            out = torch.empty_like(x)
            ops.moe_unpermute(
                rows.view(t, top, hidden), weights, places.flatten(), starts, top, out
            )
            return out

        return call

    def humming_indexed(self, form: Form) -> Call:
        """The GEMMs gather and scatter their own rows, by tables in blocks of their tile's size."""
        ops, plans, (first, second) = self._humming(form, "indexed")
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
            rows = first(*humming.prepared(self.x, form), top_k=top, **tables[sizes[0]])
            rows = second(*humming.prepared(rows, form, **humming.SILU), **tables[sizes[1]])
            return weighted_sum(rows, ids, weights, local)

        return call

    def hummings(self, *forms: Form) -> Peers:
        layers = {"indexed": self.humming_indexed, "grouped": self.humming_grouped}
        return {
            f"{form.named(humming.NAME)}/{kind}": partial(make, form)
            for form in forms
            for kind, make in layers.items()
        }


def problem(model: Model, tokens: int, skew: Skew, device: torch.device) -> Problem:
    layer = Layer(model, tokens, skew, device)
    forms = EXACT, NVFP4_FP8, MXFP4_FP8
    ours = {form.named(OURS): partial(layer.ours, form=form) for form in forms}
    return layer.problem(ours, layer.hummings(*humming.FORMS))


def in_format(format: str, model: Model, tokens: int, device: torch.device) -> Problem:
    layer, form = Layer(model, tokens, "uniform", device), Form(format)
    ours = {form.named(OURS): partial(layer.ours, form=form)}
    return layer.problem(ours, layer.hummings(form), format)


def against_its_gemms(model: Model, tokens: int, device: torch.device) -> Problem:
    layer = Layer(model, tokens, "uniform", device)
    return layer.problem({OURS: layer.ours}, {TWO_GEMMS: layer.two_gemms})


def rows(_: Options) -> Iterator[Row]:
    for name, model in MODELS.items():
        for tokens in TOKENS:
            make = partial(problem, model, tokens, "uniform")
            jobs = compiles(model, tokens, *humming.FORMS)
            yield Row(f"{name} M={tokens}", ("uniform routing",), make, jobs)
        for skew, tokens in product(SKEWS, SKEWED_TOKENS):
            make = partial(problem, model, tokens, skew)
            jobs = compiles(model, tokens, *humming.FORMS)
            yield Row(f"{name} {skew} M={tokens}", ("skewed routing",), make, jobs)
        if format := FORMATS.get(name):
            make = partial(in_format, format, model, 128)
            jobs = compiles(model, 128, Form(format))
            yield Row(f"{name} {format} M=128", ("other formats",), make, jobs)
    for name, model in OTHER_MODELS.items():
        for tokens in OTHER_TOKENS:
            make = partial(against_its_gemms, model, tokens)
            yield Row(f"{name} M={tokens}", ("other shapes",), make)
