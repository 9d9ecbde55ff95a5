"""Prints twenty seeded random shapes for `tilefish tune --file`, like those in random.txt."""

import argparse
from random import Random


def size(rng: Random, low: int, high: int, multiple: int = 1) -> int:
    """Every magnitude is about as likely."""
    return multiple * max(1, round(low * (high / low) ** rng.random() / multiple))


def attention(rng: Random, decode: bool = False) -> str:
    kv_heads = rng.choice((2, 4, 8))
    keys = size(rng, 1000, 16000) if decode else size(rng, 200, 6000)
    return (
        f"attention --batch {size(rng, 1, 24 if decode else 6)} "
        f"--heads {kv_heads * rng.choice((1, 2, 4, 8))} --kv-heads {kv_heads} "
        f"--seq-q {1 if decode else keys} --seq-k {keys} --dim {rng.choice((64, 96, 128, 256))} "
        f"--causal {int(not decode and rng.random() < 0.6)}"
    )


def decoding(rng: Random) -> str:
    return attention(rng, decode=True)


def gemm(rng: Random) -> str:
    return (
        f"gemm --m {size(rng, 1, 3000)} --n {size(rng, 1024, 16384, 128)} "
        f"--k {size(rng, 1024, 12288, 128)} --gated {rng.randrange(2)} --prepacked 2"
    )


def bsr(rng: Random) -> str:
    m, n = size(rng, 1024, 8192, 128), size(rng, 16, 4096, 8)
    return (
        f"bsr --m {m} --n {n} --typical-n {n} "
        f"--k {size(rng, 1024, 8192, 128)} --block {rng.choice((16, 32, 64, 128))} "
        f"--sparsity {rng.uniform(0.5, 0.95):.2f} "
        f"--pattern {rng.choice(('equal', 'random', 'power'))}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    rng = Random(seed)
    print(f"# python bench/tuning/draw.py --seed {seed}")
    for draw in (attention,) * 4 + (decoding,) * 3 + (gemm,) * 7 + (bsr,) * 6:
        print(f"{draw(rng)} --dtype {rng.choice(('f16', 'bf16'))}")


if __name__ == "__main__":
    main()
