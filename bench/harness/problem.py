"""What a suite gives the harness, and the helpers that suites share."""

import importlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
COLD_BYTES = 160 << 20
TOLERANCE = 0.015  # the relative error past which a 16-bit result is wrong

Call: TypeAlias = Callable[[int], Tensor]  # runs on the set of inputs with this index
Ours: TypeAlias = Mapping[str, Callable[[str | None], Call]]  # each takes a variant
Peers: TypeAlias = Mapping[str, Callable[[], Call]]


class Check(NamedTuple):
    error: Callable[[Tensor], float]  # of the output for set 0
    tolerance: float


@dataclass
class Problem:
    """Contenders are made only when their turn comes, and may raise.

    A name is `library` or `library/setting`. One that rounds to 8 bits unasked by the row has "FP8"
    in its name, and only such a form of Tilefish is compared with such a peer.
    """

    ours: Ours
    peers: Peers
    check: Check
    flop: float
    nbytes: float  # the least that must cross the memory bus
    sets: int = 1
    own_checks: Mapping[str, Check] = field(default_factory=dict)  # by contender
    fp8: bool = False  # the inputs are FP8
    busy_sm: bool = False  # Tilefish runs beside a one-thread kernel, and then alone
    eager_calls: int = 0  # a Call is a loop of this many, which the host's clock times


class Job(Protocol):
    """Builds one of a peer's kernels. It can be pickled."""

    def __call__(self) -> None: ...


class Row(NamedTuple):
    """Listing rows is free; `make` draws the data."""

    name: str
    groups: tuple[str, ...]  # the geometric means that it counts in
    make: Callable[[torch.device], Problem]
    compiles: Sequence[Job] = ()


class Options(NamedTuple):
    seed: int = 0
    thorough: bool = False


def set_count(nbytes: float, device: torch.device) -> int:
    """How many copies of the inputs it takes for each to have left L2 by its next turn."""
    return math.ceil(COLD_BYTES / nbytes) if device.type == "cuda" else 1


def copies(x: Tensor, count: int) -> list[Tensor]:
    return [x.clone() for _ in range(count)]


def sample(total: int, count: int, device: torch.device) -> Tensor:
    """Up to `count` evenly spaced indices, with the first and the last."""
    return torch.linspace(0, total - 1, min(total, count), device=device).long()


def by_row(want: Tensor, rows: Tensor, tolerance: float = TOLERANCE) -> Check:
    """The largest relative error of one row. `want` holds these rows of the output, flattened."""

    def error(output: Tensor) -> float:
        difference = output.reshape(-1, want.shape[1])[rows].to(want.dtype) - want
        return float((difference.norm(dim=1) / want.norm(dim=1).clamp_min(1e-30)).max())

    return Check(error, tolerance)


def overall(make_want: Callable[[], Tensor], rows: Tensor, tolerance: float = TOLERANCE) -> Check:
    """The relative error of these rows together. The reference is made on first use."""
    want = cache(make_want)
    return Check(lambda output: float((output[rows] - want()).norm() / want().norm()), tolerance)


def without_variant(make: Callable[[], Call]) -> Callable[[str | None], Call]:
    def checked(variant: str | None) -> Call:
        if variant:
            raise ValueError("this row runs several kernels, and takes no variant")
        return make()

    return checked


class AbsentError(Exception):
    """A peer is not installed, or does not load."""


@cache
def _loaded(name: str) -> Any:
    try:
        if not name.endswith(".so"):
            return importlib.import_module(name)
        for folder in sys.path:
            if (path := Path(folder, name)).exists():
                return torch.ops.load_library(str(path))
        return AbsentError(f"{name} is not installed")
    except Exception as error:
        return AbsentError(f"{name} does not load: {error}")


def installed(name: str) -> Any:
    """A peer's module. A library of PyTorch operators is named by its path in the package."""
    if isinstance(found := _loaded(name), AbsentError):
        raise AbsentError(*found.args)
    return found


def vllm_ops(library: str, namespace: str) -> Any:
    """vLLM's libraries use PyTorch's stable ABI, and need nothing else of vLLM."""
    installed(f"vllm/{library}.abi3.so")
    return getattr(torch.ops, namespace)
