"""Timing one call.

On a GPU a sample is one replay of a graph of about 3 ms, whose calls rotate through enough copies
of the inputs to stay out of cache. Contenders take turns, with 10 ms of idle before each sample, so
these are burst figures. On a CPU a sample is one call.
"""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import TypeAlias

import torch
from torch import Tensor

Call: TypeAlias = Callable[[], Tensor]

ROTATION_BYTES = 160 * 2**20
GRAPH_US = 3000.0
IDLE_SECONDS = 0.01


def set_count(input_bytes: int, device: torch.device) -> int:
    """How many copies of the inputs it takes for each to have left the cache by its next turn."""
    return math.ceil(ROTATION_BYTES / input_bytes) if device.type == "cuda" else 1


def copies(x: Tensor, count: int) -> Sequence[Tensor]:
    """`count` contiguous tensors with x's values, at different addresses."""
    return [x.contiguous()] if count == 1 else x.expand(count, *x.shape).contiguous().unbind()


def rotation(*inputs: Tensor) -> list[tuple[Tensor, ...]]:
    count = set_count(sum(x.nbytes for x in inputs), inputs[0].device)
    return list(zip(*(copies(x, count) for x in inputs), strict=True))


class EagerTimer:
    """Times calls on the host. `output` is the result of the last one."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._call = calls[0]
        self.output = self._call()

    def sample(self) -> float:
        start = time.perf_counter()
        self.output = self._call()
        return (time.perf_counter() - start) * 1e6


class GraphTimer:
    """Times a graph of the calls, which must have run once already on the current stream."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls  # they hold the inputs that the graph reads
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._capture(1)
        # A very short graph measures mostly its own launch, so the estimate may take two steps.
        for _ in range(2):
            call_us = self.sample()
            if call_us * self._count > GRAPH_US * 2 / 3:
                break
            self._capture(round(GRAPH_US / (call_us * len(calls))))
        self.output.fill_(math.nan)

    def _capture(self, laps: int) -> None:
        calls = self._calls
        # torch.cuda.graph would also empty the allocator's cache, which costs more than the race.
        graph = torch.cuda.CUDAGraph()
        outputs = {}  # kept alive, so that results rotate through memory as the inputs do
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            for _ in range(laps):
                for index, call in enumerate(calls):
                    outputs[index] = call()
        except Exception:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        graph.replay()  # the first replay also uploads the graph
        torch.cuda.synchronize()
        self._graph, self._outputs, self._count = graph, outputs, laps * len(calls)
        self.output = outputs[len(calls) - 1]

    def sample(self) -> float:
        self._start.record()
        self._graph.replay()
        self._end.record()
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) * 1e3 / self._count


Timer: TypeAlias = EagerTimer | GraphTimer


def interleaved(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Each timer's median time for one call, in microseconds."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(IDLE_SECONDS)
            samples[name].append(timer.sample())
    return {name: median(times) for name, times in samples.items()}


def device_works(device: torch.device) -> bool:
    """False after a fault that outlives its call, such as a bad address or a broken capture."""
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True
