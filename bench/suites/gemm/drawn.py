"""Linears and layers of experts drawn from a seed, on which nothing has been tuned."""

import math
import random
from collections.abc import Iterator
from functools import partial

from harness.problem import Options, Row

from . import experts, humming, linear

TOKENS = ((1, 32), (33, 127), (128, 511), (512, 8192))


def _between(draw: random.Random, low: int, high: int, step: int = 1) -> int:
    """A multiple of `step`, uniform in its logarithm."""
    return step * round(low * math.pow(high / low, draw.random()) / step)


def _linears(draw: random.Random, label: str, format: str | None) -> Iterator[Row]:
    n, k = _between(draw, 2048, 20480, 256), _between(draw, 2048, 16384, 128)
    gate = n > k and draw.random() < 0.7
    name = f"{label} {n}x{k}{' gated' * gate}"
    bands = [(_between(draw, low, high), f"{low} to {high} tokens") for low, high in TOKENS]
    for m, group in bands:
        jobs = linear.compiles(m, n << gate, k, *humming.FORMS)
        make = partial(linear.problem, m, n, k, gate)
        yield Row(f"{name} M={m}", ("linears", group), make, jobs)
    if format:
        for m, _ in bands:
            jobs = linear.compiles(m, n << gate, k, *linear.FORMATS[format])
            make = partial(linear.in_format, format, m, n, k, gate)
            yield Row(f"{name} {format} M={m}", ("other formats",), make, jobs)


def _experts(draw: random.Random, label: str) -> Iterator[Row]:
    count, top = _between(draw, 16, 128, 8), draw.choice((2, 4, 6, 8))
    hidden, inner = _between(draw, 2048, 5120, 256), _between(draw, 512, 2048, 128)
    model = experts.Model(count, count, top, hidden, inner)
    for low, high in TOKENS:
        tokens = _between(draw, low, high)
        make = partial(experts.problem, model, tokens, "uniform")
        name = f"{label} {top} of {count} experts {hidden}x{inner} M={tokens}"
        yield Row(name, ("experts",), make, experts.compiles(model, tokens, *humming.FORMS))


def rows(options: Options) -> Iterator[Row]:
    draw = random.Random(options.seed)
    for number, format in enumerate((None, None, *linear.FORMATS)):
        yield from _linears(draw, f"{options.seed}.{number}", format)
    for number in 4, 5:
        yield from _experts(draw, f"{options.seed}.{number}")
