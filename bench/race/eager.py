"""What one eager attention call costs: the host's time for a loop of them and a final wait.

The race runs in a process of its own, as `python -m race.eager`, because the log that tells the
other suites their variants would be timed here.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilefish

from . import attention
from .contest import Contender, Entry, Job, Options, race
from .record import OURS, Goal, Row, rounded
from .timing import Call

CALLS = 300
SHAPE = attention.small_shape(8, 512)
GOAL = Goal(tuple(attention.BACKENDS), bar=1.8)


def _loop(
    function: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, backend: SDPBackend | None
) -> list[Call]:
    def run() -> Tensor:
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            for _ in range(CALLS):
                out = function(q, k, v)
        if out.is_cuda:
            torch.cuda.synchronize()
        return out

    return [run]


def race_calls(shape: attention.Shape, options: Options) -> list[Row]:
    (q, k, v), expected = attention.problem(shape, options.device)
    tq, tk, tv = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    transposed = replace(expected, values=expected.values.transpose(1, 2), dim=2)
    sdpa = "scaled_dot_product_attention"
    contenders = [
        Contender(OURS, partial(_loop, tilefish.attention, q, k, v, None), expected),
        Contender(
            f"{OURS} {sdpa}",
            partial(_loop, tilefish.scaled_dot_product_attention, tq, tk, tv, None),
            transposed,
        ),
    ]
    for name, backend in attention.BACKENDS.items():
        calls = partial(_loop, functional.scaled_dot_product_attention, tq, tk, tv, backend)
        contenders.append(Contender(name, calls, transposed))
    flops = CALLS * shape.flops
    entries = [Entry("attention", flops, [GOAL]), Entry(sdpa, flops, [GOAL], f"{OURS} {sdpa}")]
    # A race on the CPU is one that is timed by the host's clock, with no graph.
    rows = race(replace(options, device=torch.device("cpu")), contenders, entries)
    for row in rows:
        row["us"] = {name: rounded(us / CALLS) for name, us in row.get("us", {}).items()}
    return rows


def _in_a_quiet_process(options: Options) -> list[Row]:
    done = subprocess.run(
        [sys.executable, "-m", __name__, str(options.device), str(options.rounds)],
        env=os.environ | {"TILEFISH_LOG": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")
    return list(json.loads(done.stdout.splitlines()[-1]))


def jobs() -> Iterator[Job]:
    yield Job(str(SHAPE), _in_a_quiet_process)


if __name__ == "__main__":
    print(json.dumps(race_calls(SHAPE, Options(torch.device(sys.argv[1]), int(sys.argv[2])))))
