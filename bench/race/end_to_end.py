"""Whole layers: Tilefish's attention and NVFP4 modules against SDPA and bf16 cuBLAS.

Both sides have the same weight values, a fused qkv projection, and the same kernels for norms, RoPE
and residuals. The peer's gate and up are one GEMM followed by a fused gate, and it races with the
best of SDPA's back ends and cache layouts. Each output is checked against the stack in fp64.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilefish
from tilefish.nn import NVFP4GatedMLP, NVFP4Linear

from . import attention, nvfp4, stack
from .contest import Contender, Entry, Expected, Job, Options, race, sampled_rows
from .record import OURS, Goal, Row, rounded
from .stack import Cache, Glue, Inputs, Layer, Sizes, Step
from .timing import Call

PEER = "bf16 with SDPA"
BYTES_BAR = 0.3
BF16 = torch.bfloat16
# With a power of two, every decoded weight is exact in bf16.
GLOBAL_SCALE = 2.0**-12


class StackExpected(Expected):
    def error(self, output: Tensor) -> float:
        """The usual tolerance is for one operator, and a stack rounds its activations often."""
        return super().error(output) / 2


def _glue(device: torch.device) -> Glue:
    if device.type != "cuda":
        return stack.PLAIN
    from . import gate, glue  # they need Triton

    return Glue(glue.add_norm, glue.rotate, gate.silu_gate)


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
            linears = [NVFP4Linear(weight) for weight in weights]
            mlp = NVFP4GatedMLP(linears[2], linears[3], linears[4])
            self.ours.append(Layer(linears[0], linears[1], mlp))
            self.our_bytes += sum(x.nbytes for linear in linears for x in linear.buffers())
            qkv, output, gate, up, down = map(self._decoded, weights)
            self._dense.append((qkv, output, torch.cat([gate, up]), down))
        self.dense_bytes = sum(x.nbytes for layer in self._dense for x in layer)

    @staticmethod
    def _random(shape: tuple[int, int], device: torch.device) -> tilefish.NVFP4:
        return tilefish.quantize_nvfp4(nvfp4.activations(shape, BF16, device), GLOBAL_SCALE)

    @staticmethod
    def _decoded(weight: tilefish.NVFP4) -> Tensor:
        assert weight.scales is not None
        return nvfp4.decode(weight.data, weight.scales).to(BF16) * GLOBAL_SCALE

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
    return attention.reference(q, k, v, positions <= positions[-q.shape[1] :, None])


class Problem:
    """One new token for each of `batch` sequences of `keys` tokens, or all their tokens."""

    def __init__(
        self, sizes: Sizes, batch: int, keys: int, prefill: bool, device: torch.device
    ) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=BF16, device=device)

        self.model, self._glue = shared_model(sizes, device), _glue(device)
        queries = keys if prefill else 1
        self._inputs = Inputs(
            normal(batch * queries, sizes.hidden),
            normal(batch * queries, sizes.hidden),
            [1 + 0.1 * normal(sizes.hidden) for _ in range(2 * sizes.layers + 1)],
            *stack.rope_tables(keys, sizes.dim, device),
        )
        # Attention averages its values. Large ones keep its result big enough to be verified.
        shape, size = (batch, keys, sizes.kv_heads, sizes.dim), math.sqrt(keys) / 4
        self._caches = [(normal(*shape), size * normal(*shape)) for _ in range(sizes.layers)]
        pairs = keys * (keys + 1) // 2 if prefill else keys
        weights = sum(map(math.prod, sizes.matrices))
        self.flops = sizes.layers * batch * (2.0 * queries * weights + 4.0 * sizes.hidden * pairs)

    def expected(self) -> Expected:
        inputs = self._inputs._replace(residual=self._inputs.residual.double())
        caches = [(k.double(), v.double()) for k, v in self._caches]
        values = stack.forward(self.model.dense(stack.PLAIN), _exact, stack.PLAIN, inputs, caches)
        rows = sampled_rows(len(values), values.device, count=256)
        return StackExpected(values[rows], rows, 0, BF16)

    def _own_caches(self, layout: str) -> list[Cache]:
        def copy(x: Tensor) -> Tensor:
            return x.clone() if layout == "bshd" else x.transpose(1, 2).contiguous().transpose(1, 2)

        return [(copy(k), copy(v)) for k, v in self._caches]

    def calls(self, layers: list[Layer], attend: stack.Attend, layout: str) -> list[Call]:
        caches = self._own_caches(layout)
        return [partial(stack.forward, layers, attend, self._glue, self._inputs, caches)]

    def contenders(self) -> list[Contender]:
        expected, dense = self.expected(), self.model.dense(self._glue)
        peers = [
            Contender(
                PEER,
                partial(self.calls, dense, partial(_sdpa, backend), layout),
                expected,
                f"{name}, {layout}",
            )
            for (name, backend), layout in product(attention.BACKENDS.items(), ("bshd", "bhsd"))
        ]
        ours = partial(self.calls, self.model.ours, _ours, "bshd")
        return [Contender(OURS, ours, expected), *peers]


def race_stack(
    sizes: Sizes, batch: int, keys: int, prefill: bool, goal: Goal, options: Options
) -> list[Row]:
    problem = Problem(sizes, batch, keys, prefill, options.device)
    return race(options, problem.contenders(), [Entry("", problem.flops, [goal])])


def weigh(sizes: Sizes, options: Options) -> list[Row]:
    """The one goal for which less is better."""
    model = shared_model(sizes, options.device)
    share = model.our_bytes / model.dense_bytes
    goal = {"against": ["bf16's bytes"], "value": rounded(share), "bar": BYTES_BAR}
    sizes_in_bytes = {OURS: model.our_bytes, PEER: model.dense_bytes}
    return [{"bytes": sizes_in_bytes, "goals": [goal | {"bar_met": share <= BYTES_BAR}]}]


def jobs() -> Iterator[Job]:
    sizes, keys = Sizes(), 2048
    for batch, prefill, bar, aim in (
        (1, False, 1.8, 2.5),
        (16, False, 1.5, 1.9),
        (1, True, 0.95, 1.1),
    ):
        title = f"{sizes.layers} layers, {'prefill' if prefill else 'decode'}, {batch} x {keys}"
        goal = Goal((PEER,), bar, aim)
        yield Job(f"{title} tokens", partial(race_stack, sizes, batch, keys, prefill, goal))
    yield Job(f"{sizes.layers} layers, memory for linear weights", partial(weigh, sizes))
