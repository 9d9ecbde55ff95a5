"""Attention on the steps that servers issue, and on small shapes."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from statistics import NormalDist
from typing import Any

import torch
from harness.problem import FP16, Options, Peers, Problem, Row

from . import flash, flashinfer, ours, pytorch
from .step import Inputs, Step


def problem(step: Step, peers: Callable[[Inputs], Peers], device: torch.device) -> Problem:
    x = Inputs(step, device)
    return Problem(
        ours.contenders(x),
        {} if step.busy_sm else peers(x),
        x.check(),
        x.flop(),
        step.nbytes(),
        len(x.sets),
        fp8=step.fp8,
        busy_sm=step.busy_sm,
    )


def server_peers(x: Inputs, thorough: bool = False) -> Peers:
    return {**flash.contenders(x), **flashinfer.contenders(x), **pytorch.contenders(x, thorough)}


def log_normal(count: int, median: int = 1024, longest: int = 32768) -> list[int]:
    """Evenly spaced quantiles, so that the median and the tail are as named, in a fixed shuffle."""
    z = [NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)]
    lengths = [round(median * (longest / median) ** (x / z[-1])) for x in z]
    random.Random(0).shuffle(lengths)
    return lengths


def prompts(draw: random.Random, total: int, shortest: int = 50, longest: int = 4000) -> list[int]:
    lengths: list[int] = []
    while total - sum(lengths) > longest:
        lengths.append(round(shortest * (longest / shortest) ** draw.random()))
    return [*lengths, total - sum(lengths)]


def decode(name: str, keys: list[int], queries: int = 1, **more: Any) -> Step:
    return Step(name, keys, [queries] * len(keys), **more)


def mixed(name: str, keys: list[int], chunk: int, past: int = 6144, **more: Any) -> Step:
    """Decodes, and then a chunk of a prompt."""
    return Step(name, [*keys, past + chunk], [1] * len(keys) + [chunk], **more)


def dense(
    batch: int, seq: int, heads: int, kv_heads: int, dim: int, causal: bool = False,
    title: str = "dense {}", **more: Any,
) -> Step:  # fmt: skip
    name = title.format(f"{batch}x{seq} h{heads}/{kv_heads} d{dim}{' causal' * causal}")
    lengths = [seq] * batch
    return Step(name, lengths, lengths, heads, kv_heads, dim, page=0, causal=causal, **more)


TAIL, SKEWED, PACKED = log_normal(64), [65536] + [1024] * 31, prompts(random.Random(1), 16384)
TABLE = 131072
GPT_OSS: dict[str, Any] = {"heads": 64, "dim": 64, "window": 128}
MLA: dict[str, Any] = {"kv_heads": 1, "dim": 576, "v_dim": 512, "page": 64, "latent": True}

STEPS = {
    ("serving", "decode"): [
        decode("decode 1x32k", [32768]),
        decode("decode 8x4k", [4096] * 8),
        decode("decode 64x2k", [2048] * 64),
        decode("decode 256x512", [512] * 256),
        decode("decode 20x4k", [4096] * 20),
        decode("decode lognormal 64", TAIL),
        decode("decode skewed 64k+31x1k", SKEWED),
        decode("decode skewed 128k+63x1k", [131072] + [1024] * 63),
        decode("table128k decode 1x1k", [1024], capacity=TABLE),
        decode("table128k decode 8x4k", [4096] * 8, capacity=TABLE),
        decode("table128k decode lognormal 64", TAIL, capacity=TABLE),
        decode("table128k decode skewed 64k+31x1k", SKEWED, capacity=TABLE),
        decode("speculative 32x4k q4", [4096] * 32, 4),
        decode("speculative lognormal 32 q4", log_normal(32), 4),
        decode("page1 decode 64x2k", [2048] * 64, page=1),
        decode("page1 decode lognormal 64", TAIL, page=1),
        decode("gpt-oss decode lognormal 64", TAIL, **GPT_OSS),
        decode("shard 8/1 decode 64x2k", [2048] * 64, heads=8, kv_heads=1),
        decode("shard 8/1 decode lognormal 64", TAIL, heads=8, kv_heads=1),
        decode("d256 16/8 decode 64x2k", [2048] * 64, heads=16, dim=256),
    ],
    ("serving", "mixed steps"): [
        mixed("mixed 2048 over 6k + 63x2k", [2048] * 63, 2048),
        mixed("mixed 2048 over 6k + 63 lognormal", log_normal(63), 2048),
        mixed("mixed 512 over 6k + 63 lognormal", log_normal(63), 512),
    ],
    ("serving", "prefill"): [
        Step("chunk 2048 over 6k", [8192], [2048]),
        Step("page1 chunk 2048 over 6k", [8192], [2048], page=1),
        Step("prefill varlen 16k", PACKED, PACKED, page=0),
        Step("prefill varlen 16k paged", PACKED, PACKED),
        Step("gpt-oss prefill varlen 16k paged", PACKED, PACKED, **GPT_OSS),
        Step("d256 16/8 prefill varlen 16k", PACKED, PACKED, heads=16, dim=256, page=0),
    ],
    ("dense",): [
        dense(1, 512, 8, 8, 64, title="dense {} fp16", dtype=FP16),
        dense(1, 1024, 16, 16, 64, title="dense {} fp16", dtype=FP16),
        dense(1, 512, 32, 8, 128, True),
        dense(1, 2048, 32, 8, 128, True),
        dense(1, 8192, 32, 8, 128, True),
        dense(4, 4096, 32, 32, 64),
        dense(4, 4096, 32, 32, 64, True),
        dense(16, 1024, 16, 16, 128),
        dense(1, 16384, 16, 16, 128),
        dense(1, 16384, 16, 16, 128, True),
        dense(4, 4096, 8, 8, 256),
        dense(4, 4096, 8, 8, 256, True),
    ],
    ("dims 160 and 192",): [dense(4, 2048, 16, 16, dim) for dim in (160, 192)],
    ("large logits",): [dense(4, 4096, 16, 16, 128, True, "q scaled by 16, {}", q_deviation=16)],
    ("beside a busy SM",): [dense(4, 4096, 16, 16, 128, True, "busy SM, {}", busy_sm=True)],
    ("padded masks",): [
        dense(8, 2048, 32, 8, 128, True, "bool mask, padded {}", mask="padded"),
        dense(8, 2048, 12, 12, 64, False, "bool mask, padded {}", mask="padded"),
    ],
    ("FP8 decode",): [
        decode("fp8 decode 8x4k", [4096] * 8, fp8=True),
        decode("fp8 decode 64x2k", [2048] * 64, fp8=True),
        decode("fp8 decode lognormal 64", TAIL, fp8=True),
    ],
    ("FP8 prefill",): [
        dense(1, 8192, 32, 8, 128, True, "fp8 {}", fp8=True),
        dense(1, 16384, 16, 16, 128, False, "fp8 {}", fp8=True),
    ],
    ("MLA decode",): [
        decode("mla decode 64x4k h128", [4096] * 64, heads=128, **MLA),
        decode("mla decode 64x4k h16", [4096] * 64, heads=16, **MLA),
        decode("mla decode lognormal 64 h16", TAIL, heads=16, **MLA),
    ],
    ("MLA prefill",): [dense(2, 4096, 32, 32, 192, True, "mla prefill {} v128", v_dim=128)],
    ("block-sparse",): [dense(1, 16384, 16, 16, 128, False, "block-sparse 11% {}", mask="blocks")],
}


def rows(options: Options) -> Iterator[Row]:
    peers = partial(server_peers, thorough=options.thorough)
    for groups, steps in STEPS.items():
        yield from (Row(step.name, groups, partial(problem, step, peers)) for step in steps)


def small(heads: int, tokens: int, in_cache: bool = False) -> Step:
    title = "{} fp16" + ", in cache" * in_cache
    return dense(1, tokens, heads, heads, 64, title=title, dtype=FP16, in_cache=in_cache)


def small_rows(_: Options) -> Iterator[Row]:
    for heads, tokens in ((8, 512), (1, 1024), (16, 1024)):
        for step in (small(heads, tokens), small(heads, tokens, in_cache=True)):
            yield Row(step.name, ("fp16",), partial(problem, step, pytorch.sdpa_contenders))
