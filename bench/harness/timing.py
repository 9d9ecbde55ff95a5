"""Timing one contender.

On a GPU a sample is one replay of a CUDA graph of about 3 ms, whose calls rotate through the sets
of inputs. Without a graph it is one call, by the host's clock.
"""

import math
import time
from functools import cache

import torch
from torch import Tensor

from .problem import Call

GRAPH_US, MOST_CALLS = 3000, 100
BUSY_CYCLES = 40_000_000  # 20 ms or more


class HostTimer:
    def __init__(self, call: Call, calls_inside: int) -> None:
        self._call, self._count = call, calls_inside

    def output(self) -> Tensor:
        return self._call(0)

    def sample(self) -> float:
        start = time.perf_counter()
        self._call(0)
        return (time.perf_counter() - start) * 1e6 / self._count


class GraphTimer:
    """The current stream must not be the default one, which cannot be captured."""

    def __init__(self, call: Call, sets: int) -> None:
        self._call = call  # a graph does not keep its inputs alive
        for index in range(sets):  # compiles and loads what it needs
            call(index)
        self._capture(sets, laps=1)
        if (laps := min(MOST_CALLS, int(GRAPH_US / self._replay())) // sets) > 1:
            self._capture(sets, laps)

    def _capture(self, sets: int, laps: int) -> None:
        # torch.cuda.graph would also empty the allocator's cache, which takes longer than a row.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            for _ in range(laps):
                output = self._call(0)
                for index in range(1, sets):
                    self._call(index)
        finally:
            graph.capture_end()
        graph.replay()  # the first replay also uploads the graph
        torch.cuda.synchronize()
        self._graph, self._output, self._count = graph, output, laps * sets

    def _replay(self) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3 / self._count

    def output(self) -> Tensor:
        """What the graph itself writes for set 0."""
        self._output.fill_(math.nan)
        self._graph.replay()
        return self._output

    def sample(self) -> float:
        return self._replay()


@cache
def _other_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream(priority=-1)


class BusyTimer(GraphTimer):
    """Meanwhile one thread spins on another stream, as a collective or a copy kernel might."""

    def sample(self) -> float:
        with torch.cuda.stream(_other_stream()):
            torch.cuda._sleep(BUSY_CYCLES)
        us = self._replay()
        ended_first = _other_stream().query()
        _other_stream().synchronize()
        # A graph that waited for the other kernel is a result; one that ran after it is not.
        if ended_first and us * self._count < 2 * GRAPH_US:
            raise RuntimeError("the one-thread kernel did not run beside the graph")
        return us


def device_works(device: torch.device) -> bool:
    """False after a fault that outlives its call, such as a bad address or a broken capture."""
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True
