"""Attention against SDPA's cuDNN and flash back ends, and against Tilefish's own plain cases."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, product

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilefish

from .contest import Contender, Entry, Expected, Job, Options, race, sampled_rows
from .record import DECODE, OURS, SWEEP, Goal, Row
from .timing import Call, rotation

BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
FLASH = Goal(("flash",))
MIXED_LENGTHS = (37, 5000, 811, 128, 2500, 1, 3333, 260, 1500, 95, 1999, 720)
CAUSAL = f"{OURS} causal 4096"


@dataclass(frozen=True)
class Shape:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False  # only with as many queries as keys, where both alignments agree
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        length = f"{self.keys} {'tokens' if self.queries == self.keys else 'keys'}"
        causal = ", causal" if self.causal else ""
        dtype = "fp16" if self.dtype == torch.float16 else "bf16"
        return f"{self.batch} x {length}, {heads} heads, d{self.dim}, {dtype}{causal}"

    @property
    def flops(self) -> float:
        pairs = _visible_pairs(self.keys, self.keys) if self.causal else self.queries * self.keys
        return 4.0 * self.batch * self.heads * self.dim * pairs

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        def normal(length: int, heads: int) -> Tensor:
            return torch.randn(self.batch, length, heads, self.dim, dtype=self.dtype, device=device)

        q = normal(self.queries, self.heads)
        return q, normal(self.keys, self.kv_heads), normal(self.keys, self.kv_heads)


def small_shape(heads: int, tokens: int) -> Shape:
    return Shape(1, tokens, tokens, heads, heads, 64, dtype=torch.float16)


def _visible_pairs(tokens: int, window: int) -> int:
    """Query and key pairs when each query sees itself and up to `window - 1` keys before."""
    window = min(window, tokens)
    return window * (window + 1) // 2 + (tokens - window) * window


def reference(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """fp64 attention on [batch, seq, heads, dim]; `visible` is [queries, keys]."""
    grouped = q.double().unflatten(2, (k.shape[2], -1))
    logits = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k.double()) / math.sqrt(q.shape[-1])
    if visible is not None:
        logits = logits.masked_fill(~visible, -math.inf)
    return torch.einsum("bhgqk,bkhd->bqhgd", logits.softmax(-1), v.double()).flatten(2, 3)


def expect(q: Tensor, k: Tensor, v: Tensor, first_keys: Tensor | None) -> Expected:
    """With `first_keys`, query i sees keys first_keys[i] to i; otherwise all."""
    rows = sampled_rows(q.shape[1], q.device)
    visible = None
    if first_keys is not None:
        keys = torch.arange(k.shape[1], device=q.device)
        visible = (keys >= first_keys[rows, None]) & (keys <= rows[:, None])
    return Expected(reference(q[:, rows], k, v, visible), rows, 1, q.dtype)


def problem(shape: Shape, device: torch.device) -> tuple[tuple[Tensor, ...], Expected]:
    inputs = shape.inputs(device)
    first_keys = torch.zeros(shape.queries, device=device) if shape.causal else None
    return inputs, expect(*inputs, first_keys)


def _sets(inputs: Sequence[Tensor], warm: bool) -> list[tuple[Tensor, ...]]:
    return [tuple(x.contiguous() for x in inputs)] if warm else rotation(*inputs)


def our_calls(shape: Shape, inputs: Sequence[Tensor], warm: bool = False) -> list[Call]:
    return [partial(tilefish.attention, *qkv, causal=shape.causal) for qkv in _sets(inputs, warm)]


def _sdpa(backend: SDPBackend, shape: Shape, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=shape.causal, enable_gqa=shape.heads != shape.kv_heads
        ).transpose(1, 2)


def _sdpa_calls(
    backend: SDPBackend, layout: str, shape: Shape, inputs: Sequence[Tensor], warm: bool
) -> list[Call]:
    if layout == "bhsd":
        sets = _sets([x.transpose(1, 2) for x in inputs], warm)
    else:
        sets = [tuple(x.transpose(1, 2) for x in qkv) for qkv in _sets(inputs, warm)]
    return [partial(_sdpa, backend, shape, *qkv) for qkv in sets]


def _contenders(
    shape: Shape, inputs: Sequence[Tensor], expected: Expected, warm: bool = False
) -> list[Contender]:
    peers = [
        Contender(
            name, partial(_sdpa_calls, backend, layout, shape, inputs, warm), expected, layout
        )
        for (name, backend), layout in product(BACKENDS.items(), ("bshd", "bhsd"))
    ]
    return [Contender(OURS, partial(our_calls, shape, inputs, warm), expected), *peers]


def race_small(shape: Shape, goals: Sequence[Goal], options: Options) -> list[Row]:
    inputs, expected = problem(shape, options.device)
    rows = []
    for form, warm in (("out of cache", False), ("in cache", True)):
        contenders = _contenders(shape, inputs, expected, warm)
        rows += race(options, contenders, [Entry(form, shape.flops, goals)])
    return rows


def race_sweep(shape: Shape, options: Options) -> list[Row]:
    # cuDNN compiles a kernel for each shape and layout, so similar shapes share one trial.
    family = f"attention d{shape.dim} {shape.heads}/{shape.kv_heads}"
    entry = Entry("", shape.flops, [Goal(("cuDNN",), bar=0.85), FLASH], group=SWEEP)
    return race(options, _contenders(shape, *problem(shape, options.device)), [entry], family)


def _paged_calls(inputs: Sequence[Tensor], page: int) -> list[Call]:
    """The same keys and values, in pages that are scattered at random."""
    q, k, v = inputs
    batch, keys = k.shape[:2]
    order = torch.randperm(batch * keys // page, device=q.device)
    table = order.argsort().view(batch, -1).int()
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=q.device)
    pages = (x.view(-1, page, *x.shape[2:])[order] for x in (k, v))
    return [
        partial(tilefish.attention, *qkv, block_table=table, kv_lengths=lengths)
        for qkv in rotation(q, *pages)
    ]


def race_decode(shape: Shape, options: Options) -> list[Row]:
    inputs, expected = problem(shape, options.device)
    contiguous = f"{OURS} contiguous"
    ours, *peers = _contenders(shape, inputs, expected)
    contenders = [replace(ours, name=contiguous), *peers]
    entries = [Entry("contiguous", shape.flops, [Goal(("cuDNN",)), FLASH], contiguous, DECODE)]
    for page in (16, 256):
        name = f"{OURS} pages of {page}"
        contenders.append(Contender(name, partial(_paged_calls, inputs, page), expected))
        goal = Goal((contiguous,), 0.85, 0.97)
        entries.append(Entry(f"pages of {page}", shape.flops, [goal], name))
    return race(options, contenders, entries)


def _packed_calls(inputs: Sequence[Tensor], lengths: Sequence[int]) -> list[Call]:
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=inputs[0].device)
    longest = max(lengths)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return tilefish.attention_varlen(
            q[0], k[0], v[0], starts, starts, longest, longest, causal=True
        )[None]

    return [partial(call, *qkv) for qkv in rotation(*inputs)]


def _window_calls(inputs: Sequence[Tensor], window: int) -> list[Call]:
    attend = partial(tilefish.attention, causal=True, window=(window - 1, 0))
    return [partial(attend, *qkv) for qkv in rotation(*inputs)]


def race_varlen(plain: Shape, lengths: Sequence[int], window: int, options: Options) -> list[Row]:
    """A packed batch and a sliding window over sum(lengths) tokens, per visible pair of `plain`."""
    device, tokens = options.device, sum(lengths)
    plain_inputs, plain_expected = problem(plain, device)
    contenders = [Contender(CAUSAL, partial(our_calls, plain, plain_inputs), plain_expected)]
    entries = []
    inputs = replace(plain, batch=1, queries=tokens, keys=tokens).inputs(device)
    counts = torch.tensor(lengths)
    forms = {
        f"{len(lengths)} packed sequences of {min(lengths)} to {max(lengths)}": (
            partial(_packed_calls, inputs, lengths),
            (counts.cumsum(0) - counts).repeat_interleave(counts),
            sum(_visible_pairs(length, length) for length in lengths),
        ),
        f"window of {window}": (
            partial(_window_calls, inputs, window),
            torch.arange(tokens) - window + 1,
            _visible_pairs(tokens, window),
        ),
    }
    for form, (calls, first_keys, pairs) in forms.items():
        name, flops = f"{OURS} {form}", 4.0 * plain.heads * plain.dim * pairs
        contenders.append(Contender(name, calls, expect(*inputs, first_keys.to(device))))
        entries.append(Entry(form, flops, [Goal((CAUSAL,), 0.7, 0.9, flops / plain.flops)], name))
    return race(options, contenders, entries)


def small_jobs() -> Iterator[Job]:
    both, over_flash = tuple(BACKENDS), Goal(("flash",), 1.2)
    for shape, goals in (
        (small_shape(8, 512), [Goal(both, 1.8, 2.5), over_flash]),
        (small_shape(1, 1024), [Goal(both, 1.8, 2.5)]),
        (small_shape(16, 1024), [Goal(both, 1.15, 1.5), over_flash]),
    ):
        yield Job(str(shape), partial(race_small, shape, goals))


def sweep_jobs() -> Iterator[Job]:
    shapes = [
        Shape(16384 // tokens, tokens, tokens, 2048 // dim, 2048 // dim, dim, causal)
        for dim, causal, tokens in product((64, 128, 256), (False, True), (1024, 4096, 16384))
    ]
    shapes += [Shape(1, tokens, tokens, 32, 8, 128, causal=True) for tokens in (512, 2048, 8192)]
    return (Job(str(shape), partial(race_sweep, shape)) for shape in shapes)


def decode_jobs() -> Iterator[Job]:
    for batch, keys in ((1, 4096), (1, 32768), (16, 4096), (64, 4096)):
        shape = Shape(batch, 1, keys, 32, 8, 128)
        yield Job(str(shape), partial(race_decode, shape))


def varlen_jobs() -> Iterator[Job]:
    plain = Shape(4, 4096, 4096, 16, 16, 128, causal=True)
    title = f"{sum(MIXED_LENGTHS)} tokens, 16 heads, d128, bf16, causal"
    yield Job(title, partial(race_varlen, plain, MIXED_LENGTHS, 1024))
