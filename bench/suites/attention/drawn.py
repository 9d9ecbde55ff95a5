"""Attention's steps drawn from a seed, on which nothing has been tuned."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from harness.problem import Options, Row

from .rows import MLA, decode, dense, mixed, problem, prompts, server_peers
from .step import Step

SERVING = ("decode",) * 6 + ("speculative",) * 2 + ("mixed",) * 4 + ("prefill",) * 2
SPECIAL = ("FP8 decode", "MLA decode", "FP8 prefill", "dims 160 and 192")
HEADS = ((32, 8), (64, 8), (40, 8), (28, 4), (32, 4), (16, 2), (24, 8), (8, 1), (16, 16))
MOST_BYTES = 1 << 30  # of keys and values, before the shortest are lengthened


def _lengths(draw: random.Random, most: int) -> tuple[str, list[int]]:
    batch, median = round(2 ** draw.uniform(1, 8)), 2 ** draw.uniform(8, 12)
    spreads: dict[str, Callable[[], float]] = {
        "lognormal": lambda: draw.lognormvariate(0, 1.2),
        "uniform": lambda: draw.uniform(0, 2),
        "near-equal": lambda: draw.uniform(0.9, 1.1),
        "outliers": lambda: 30 if draw.random() < 0.05 else draw.uniform(0.5, 1.5),
    }
    name = draw.choice(list(spreads))
    lengths = [median * spreads[name]() for _ in range(batch)]
    shrink = min(1, most / sum(lengths))
    return f"{name} {batch}", [min(131072, max(8, round(n * shrink))) for n in lengths]


def step(kind: str, label: str, draw: random.Random) -> Step:
    (heads, kv_heads), dim = draw.choice(HEADS), draw.choice((64, 128, 128, 128, 256))
    page = draw.choice((1, 8, 16, 16, 32, 64, 256))
    shape: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "page": page}
    title = f"{label} h{heads}/{kv_heads} d{dim} page{page} {kind}"
    if kind == "prefill":
        queries = prompts(draw, draw.choice((4096, 8192, 16384)), longest=draw.choice((1000, 4000)))
        keys = [count + draw.choice((0, 0, draw.randrange(4096))) for count in queries]
        return Step(f"{title} {sum(queries)}", keys, queries, **shape)
    spread, keys = _lengths(draw, MOST_BYTES // (4 * kv_heads * dim))
    shape["capacity"] = draw.choice((0, 131072))
    if kind == "mixed":
        chunk, past = draw.randrange(128, 2049), draw.randrange(8192)
        return mixed(f"{title} {chunk} + {spread}", keys, chunk, past, **shape)
    count = 1 if kind == "decode" else draw.randint(2, 8)
    return decode(f"{title} {spread}" + f" q{count}" * (count > 1), keys, count, **shape)


def special_step(kind: str, label: str, draw: random.Random) -> Step:
    heads, kv_heads = draw.choice(HEADS)
    if kind == "FP8 decode":
        spread, keys = _lengths(draw, MOST_BYTES // (2 * kv_heads * 128))
        name = f"{label} h{heads}/{kv_heads} fp8 decode {spread}"
        return decode(name, keys, heads=heads, kv_heads=kv_heads, fp8=True)
    if kind == "MLA decode":
        heads = draw.choice((16, 32, 64, 128))
        spread, keys = _lengths(draw, MOST_BYTES // (2 * MLA["dim"]))
        return decode(f"{label} h{heads} mla decode {spread}", keys, heads=heads, **MLA)
    fp8, causal = kind == "FP8 prefill", draw.random() < 0.7
    dim, tokens = 128 if fp8 else draw.choice((160, 192)), round(2 ** draw.uniform(10, 13))
    batch, title = draw.randint(1, 16384 // tokens), f"{label} {'fp8' if fp8 else 'dense'} {{}}"
    return dense(batch, tokens, heads, kv_heads, dim, causal, title, fp8=fp8)


def rows(options: Options) -> Iterator[Row]:
    draw = random.Random(options.seed)
    for number, kind in enumerate(SERVING + SPECIAL * 4):
        make, group = (special_step, kind) if kind in SPECIAL else (step, "serving")
        drawn = make(kind, f"{options.seed}.{number}", draw)
        yield Row(drawn.name, (group,), partial(problem, drawn, server_peers))
