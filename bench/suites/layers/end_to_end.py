"""Whole layers: Tilefish's attention and NVFP4 modules against SDPA and bf16 cuBLAS.

Both sides have the same weight values, a fused qkv projection, and Tilefish's `add_rms_norm` and
`kv_append`. The peer's gate and up are one GEMM followed by a fused gate, and it runs on
each of SDPA's back ends and cache layouts. Each output is checked against the stack in fp64.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, partial

import torch
from harness.problem import (
    BF16,
    Call,
    Options,
    Problem,
    Row,
    by_row,
    installed,
    sample,
    without_variant,
)
from harness.record import OURS
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilefish
from tilefish.nn import GatedMLP, QuantizedLinear

from ..accuracy import exact_attention
from ..attention.pytorch import BACKENDS, LAYOUTS
from ..gemm.weights import decode
from . import stack
from .stack import Glue, Inputs, Layer, Sizes, Step

PEER = "bf16 with SDPA"
GLOBAL_SCALE = 2.0**-12  # with a power of two, every decoded weight is exact in bf16
TOLERANCE = 0.03  # a stack rounds its activations often


def _add_norm(residual: Tensor, update: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    normed, total = tilefish.add_rms_norm(update, residual, gain, stack.EPSILON)
    return total, normed


def _rotate(qkv: Tensor, inputs: Inputs, k_cache: Tensor, v_cache: Tensor) -> Tensor:
    batch, _, kv_heads, dim = k_cache.shape
    heads = qkv.view(len(qkv), -1, dim)
    q, k, v = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    turned = tilefish.kv_append(
        k, v, k_cache, v_cache, inputs.slots, q=q, cos=inputs.cos, sin=inputs.sin,
        positions=inputs.positions,
    )  # fmt: skip
    assert turned is not None
    return turned.view(batch, -1, *q.shape[1:])


def _glue(device: torch.device) -> Glue:
    gate = installed("suites.gemm.glue").silu_mul if device.type == "cuda" else stack.PLAIN.gate
    return Glue(_add_norm, _rotate, gate)


def _linear(weight: Tensor, x: Tensor) -> Tensor:
    return functional.linear(x, weight.to(x.dtype))  # it converts only for the fp64 reference


def _dense_mlp(gate_up: Tensor, down: Tensor, gate: Step, x: Tensor) -> Tensor:
    return _linear(down, gate(_linear(gate_up, x)))


class Model:
    """Random layers with distinct weights, as Tilefish's modules and as bf16 matrices."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.ours: list[Layer] = []
        self._dense: list[tuple[Tensor, ...]] = []
        self.our_bytes = 0
        for _ in range(sizes.layers):
            weights = [self._random(shape, device) for shape in sizes.matrices]
            linears = [QuantizedLinear(weight) for weight in weights]
            mlp = GatedMLP(linears[2], linears[3], linears[4])
            self.ours.append(Layer(linears[0], linears[1], mlp))
            self.our_bytes += sum(x.nbytes for linear in linears for x in linear.buffers())
            qkv, output, gate, up, down = map(self._decoded, weights)
            self._dense.append((qkv, output, torch.cat([gate, up]), down))

    @staticmethod
    def _random(shape: tuple[int, int], device: torch.device) -> tilefish.NVFP4:
        values = torch.randn(shape, device=device) / math.sqrt(shape[1])
        return tilefish.quantize_nvfp4(values.to(BF16), GLOBAL_SCALE)

    @staticmethod
    def _decoded(weight: tilefish.NVFP4) -> Tensor:
        assert weight.scales is not None
        return decode(weight.data, weight.scales).to(BF16) * GLOBAL_SCALE

    def dense(self, glue: Glue) -> list[Layer]:
        return [
            Layer(
                partial(_linear, qkv),
                partial(_linear, output),
                partial(_dense_mlp, gate_up, down, glue.gate),
            )
            for qkv, output, gate_up, down in self._dense
        ]


shared_model = lru_cache(maxsize=1)(Model)


def _ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return tilefish.attention(q, k, v, causal=q.shape[1] > 1)


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True
        ).transpose(1, 2)


def _exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    positions = torch.arange(k.shape[1], device=q.device)
    return exact_attention(q, k, v, positions <= positions[-q.shape[1] :, None])


class Batch:
    """One new token for each of `batch` sequences of `keys` tokens, or all their tokens."""

    def __init__(
        self, sizes: Sizes, batch: int, keys: int, prefill: bool, device: torch.device
    ) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=BF16, device=device)

        self.model, self.glue = shared_model(sizes, device), _glue(device)
        queries = keys if prefill else 1
        slots = torch.arange(batch * keys, device=device).view(batch, keys)[:, -queries:].flatten()
        self._inputs = Inputs(
            normal(batch * queries, sizes.hidden),
            normal(batch * queries, sizes.hidden),
            [1 + 0.1 * normal(sizes.hidden) for _ in range(2 * sizes.layers + 1)],
            *stack.rope_tables(keys, sizes.dim, device),
            slots % keys,
            slots,
        )
        # Attention averages its values. Large ones keep its result big enough to be verified.
        shape, size = (batch, keys, sizes.kv_heads, sizes.dim), math.sqrt(keys) / 4
        self._caches = [(normal(*shape), size * normal(*shape)) for _ in range(sizes.layers)]
        pairs = keys * (keys + 1) // 2 if prefill else keys
        weights = sum(map(math.prod, sizes.matrices))
        self.flop = sizes.layers * batch * (2 * queries * weights + 4 * sizes.hidden * pairs)
        self.nbytes = self.model.our_bytes + sum(x.nbytes for pair in self._caches for x in pair)

    def reference(self) -> Tensor:
        inputs = self._inputs._replace(residual=self._inputs.residual.double())
        caches = [(k.double(), v.double()) for k, v in self._caches]
        return stack.forward(self.model.dense(stack.PLAIN), _exact, stack.PLAIN, inputs, caches)

    def call(self, layers: list[Layer], attend: stack.Attend, heads_first: bool = False) -> Call:
        def copy(x: Tensor) -> Tensor:
            return x.transpose(1, 2).contiguous().transpose(1, 2) if heads_first else x.clone()

        caches = [(copy(k), copy(v)) for k, v in self._caches]
        return lambda _: stack.forward(layers, attend, self.glue, self._inputs, caches)


def problem(sizes: Sizes, batch: int, keys: int, prefill: bool, device: torch.device) -> Problem:
    step = Batch(sizes, batch, keys, prefill, device)
    dense, want = step.model.dense(step.glue), step.reference()
    ours = {OURS: without_variant(partial(step.call, step.model.ours, _ours))}
    peers = {
        f"{PEER}/{name}{layout}": partial(step.call, dense, partial(_sdpa, backend), heads_first)
        for name, backend in BACKENDS.items()
        for layout, heads_first in LAYOUTS.items()
    }
    sampled = sample(len(want), 256, device)
    return Problem(ours, peers, by_row(want[sampled], sampled, TOLERANCE), step.flop, step.nbytes)


def rows(_: Options) -> Iterator[Row]:
    sizes, keys = Sizes(), 2048
    for batch, kind in ((1, "decode"), (16, "decode"), (1, "prefill")):
        name = f"{sizes.layers} layers, {kind}, {batch} x {keys} tokens"
        yield Row(name, (kind,), partial(problem, sizes, batch, keys, kind == "prefill"))
