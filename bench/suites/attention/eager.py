"""What one eager attention call costs: the host's time for a loop of them and a final wait."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from harness.problem import Call, Options, Problem, Row, without_variant
from harness.record import OURS
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilefish

from .pytorch import BACKENDS, transposed
from .rows import small
from .step import Inputs, Step

CALLS = 300


def _loop(attend: Callable[..., Tensor], backend: SDPBackend | None, *qkv: Tensor) -> Tensor:
    with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
        for _ in range(CALLS):
            out = attend(*qkv)
    if out.is_cuda:
        torch.cuda.synchronize()
    return out


def problem(step: Step, device: torch.device) -> Problem:
    x = Inputs(step, device)
    qkv = x.batched(0)

    def sdpa(attend: Callable[..., Tensor], backend: SDPBackend | None = None) -> Call:
        return transposed(partial(_loop, attend, backend), x, heads_first=True)

    ours = {
        OURS: without_variant(lambda: lambda _: _loop(tilefish.attention, None, *qkv)),
        f"{OURS}/SDPA": without_variant(partial(sdpa, tilefish.scaled_dot_product_attention)),
    }
    peers = {
        name: partial(sdpa, functional.scaled_dot_product_attention, backend)
        for name, backend in BACKENDS.items()
    }
    return Problem(ours, peers, x.check(), x.flop(), step.nbytes(), eager_calls=CALLS)


def rows(_: Options) -> Iterator[Row]:
    step = small(8, 512, in_cache=True)
    yield Row(step.name, ("one call",), partial(problem, step))
