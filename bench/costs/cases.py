"""Random cases with the shapes of real models, each short enough to time many candidates."""

from collections import Counter
from collections.abc import Callable, Iterator
from random import Random

MOST_FLOPS, MOST_BYTES = {"attention": 2e11, "gemm": 8e11, "bsr": 2e11}, 3e8
# Query heads, KV heads and head dim.
HEADS = (
    (32, 8, 128), (64, 8, 128), (40, 8, 128), (28, 4, 128), (32, 4, 128), (16, 2, 128),
    (8, 1, 128), (16, 16, 128), (24, 8, 96), (64, 8, 64), (32, 8, 64), (14, 2, 64), (12, 12, 64),
    (16, 8, 256), (8, 4, 256), (8, 1, 256),
)  # fmt: skip
# Hidden size, the width of q, k and v together, and the MLP's.
DENSE = (
    (2048, 3072, 8192), (2560, 6144, 9728), (2880, 5120, 2880), (3584, 4608, 18944),
    (4096, 6144, 14336), (5120, 7168, 13824), (5120, 10240, 25600), (8192, 10240, 28672),
)  # fmt: skip
# Hidden size, an expert's width, and the experts on one GPU.
EXPERTS = (
    (2048, 768, 128), (2048, 512, 256), (2048, 1408, 64), (2880, 2880, 32), (4096, 1536, 32),
    (4096, 3584, 8), (7168, 2048, 16),
)  # fmt: skip
# The kinds of weights, and how often each is drawn.
WEIGHTS = {
    "--prepacked 2": 8,
    "--prepacked 2 --precision fp8": 8,
    "--format mxfp4 --prepacked 2": 3,
    "--format mxfp4 --prepacked 2 --precision fp8": 4,
    "--format int4 --prepacked 2": 2,
    "--format int4 --prepacked 2 --block 32 --zeros": 1,
    "--prepacked 1": 2,
    "--layout plain": 2,
}

# Flags, and at most the flops and the bytes of one call.
Drawn = tuple[str, float, float]


def size(rng: Random, low: int, high: int, multiple: int = 1) -> int:
    """Every magnitude is about as likely, and half are powers of two."""
    value = low * (high / low) ** rng.random()
    if rng.random() < 0.5:
        value = 1 << round(value).bit_length() - 1
    return multiple * max(1, round(value / multiple))


def _attention(rng: Random, batch: int, q: int, k: int, flags: str, share: float = 1) -> Drawn:
    """`share` of the queries by the keys is work."""
    heads, kv_heads, dim = rng.choice(HEADS)
    return (
        f"attention --batch {batch} --heads {heads} --kv-heads {kv_heads} --seq-q {q} --seq-k {k} "
        f"--dim {dim} --dtype bf16 {flags}",
        4 * batch * heads * q * k * dim * share,
        4 * batch * dim * (kv_heads * k + heads * q * share),
    )


def _pages(rng: Random, *lengths: str) -> str:
    page = rng.choice((1, 16, 16, 16, 16, 32, 64, 256))
    return f"--causal --varlen q --page {page} --kv-lengths {rng.choice(lengths)}"


def dense(rng: Random) -> Drawn:
    tokens = size(rng, 512, 8192)
    return _attention(rng, size(rng, 1, 16), tokens, tokens, "")


def causal(rng: Random) -> Drawn:
    tokens = size(rng, 512, 16384)
    flags = "--causal" + f" --window-left {size(rng, 128, 1024) - 1}" * (rng.random() < 0.2)
    return _attention(rng, size(rng, 1, 16), tokens, tokens, flags, 0.5)


def small(rng: Random) -> Drawn:
    tokens = size(rng, 64, 1500)
    return _attention(rng, size(rng, 1, 3), tokens, tokens, f"--causal {rng.randrange(2)}")


def decode(rng: Random) -> Drawn:
    return _attention(rng, size(rng, 1, 128), 1, size(rng, 256, 65536), "")


def paged(rng: Random) -> Drawn:
    flags, queries = _pages(rng, "full", "random", "random", "skewed"), rng.choice((1, 1, 1, 4, 8))
    return _attention(rng, size(rng, 1, 300), queries, size(rng, 512, 65536), flags)


def ragged(rng: Random) -> Drawn:
    tokens = size(rng, 256, 8192)
    return _attention(rng, size(rng, 2, 32), tokens, tokens, "--causal --varlen both", 0.25)


def mixed(rng: Random) -> Drawn:
    batch, chunk, decodes = size(rng, 4, 128), size(rng, 128, 2500), rng.choice((0.9, 1))
    flags = f"{_pages(rng, 'full', 'random')} --decodes {decodes}"
    share = 1 / batch + (1 - decodes) / 2
    return _attention(rng, batch, chunk, chunk + size(rng, 256, 8192), flags, share)


def _routed(rng: Random, slots: int, groups: int) -> str:
    """Each group's rows, from a router that is even or has its favourites."""
    skew = rng.choice((0, 0.3, 0.7))
    popularity = [rng.lognormvariate(0, skew) for _ in range(groups)]
    rows = Counter(rng.choices(range(groups), popularity, k=slots))
    return ",".join(str(rows[group]) for group in range(groups))


def _gemm(rng: Random, m: int, n: int, k: int, gated: bool, groups: int = 0) -> Drawn:
    kind = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
    flags = f"gemm --m {m} --n {n} --k {k} {kind}" + " --gated" * gated
    # A layer of experts rounds its tokens as it gathers them.
    rounded = "fp8" in kind and (gated if groups else rng.random() < 0.15)
    flags += " --dtype e4m3 --a-scale" if rounded else " --dtype bf16"
    if groups:
        flags += f" --group-rows {_routed(rng, m, groups)}"
    weights = (1 + gated) * n * k
    return flags, 2 * m * weights, max(groups, 1) * weights * 9 / 16 + 2 * m * (n + k)


def linear(rng: Random) -> Drawn:
    (hidden, qkv, mlp), ranks = rng.choice(DENSE), rng.choice((1, 1, 1, 2, 4))
    qkv, heads, mlp = (width // ranks // 32 * 32 for width in (qkv, hidden, mlp))
    n, k, gated = rng.choice(
        ((qkv, hidden, False), (hidden, heads, False), (mlp, hidden, True), (hidden, mlp, False))
    )
    m = size(rng, 1, 64) if rng.random() < 0.3 else min(size(rng, 32, 12000), 8192)
    return _gemm(rng, m, n, k, gated)


def experts(rng: Random) -> Drawn:
    hidden, width, groups = rng.choice(EXPERTS)
    n, k, gated = rng.choice(((width, hidden, True), (hidden, width, False)))
    return _gemm(rng, size(rng, 8, 32768 if groups < 256 else 16384, 4), n, k, gated, groups)


def sparse(rng: Random) -> Drawn:
    m, k, n = size(rng, 1024, 8192, 256), size(rng, 1024, 8192, 256), size(rng, 8, 8192, 8)
    kept = rng.choice((0.05, 0.1, 0.25, 0.5, 0.75))
    flags = (
        f"bsr --m {m} --n {n} --k {k} --block {rng.choice((16, 32, 64, 64, 128, 128, 256))} "
        f"--sparsity {1 - kept:g} --pattern {rng.choice(('equal', 'random', 'power'))} "
        f"--typical-n {n}"
    )
    return flags, 2 * m * n * k * kept, 2 * (m * k * kept + n * (m + k))


KINDS: dict[str, tuple[Callable[[Random], Drawn], ...]] = {
    "attention": (dense, paged, causal, mixed, small, decode, ragged, paged),
    "gemm": (linear, linear, experts),
    "bsr": (sparse,),
}


def draw(operator: str, count: int, seed: int) -> Iterator[str]:
    rng, kinds = Random(seed), KINDS[operator]
    for number in range(count):
        flops = moved = float("inf")
        while flops > MOST_FLOPS[operator] or moved > MOST_BYTES:
            flags, flops, moved = kinds[number % len(kinds)](rng)
        yield flags.strip()
