"""The NVFP4 GEMMs against 16-bit cuBLAS and torch._grouped_mm on weights decoded beforehand."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate

import torch
from torch import Tensor

import tilefish
from tilefish import NVFP4

from .contest import Contender, Entry, Expected, Job, Options, race, sampled_rows
from .record import DUAL_PREPACKED, DUAL_RAW, GROUPED, OURS, Goal, Group, Row
from .timing import Call, copies, rotation, set_count

MAIN_SHAPES = ((256, 4096, 7168), (512, 4096, 7168), (256, 3072, 4096), (512, 3072, 7168))
GROUPED_SHAPES = (
    ((80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168),
    ((40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048),
    ((192, 320), 3072, 4096),
    ((128, 384), 4096, 1536),
)
# Powers of two with their odd neighbours, where a new tile or wave begins.
SWEEP_ROWS = (1, 3, 8, 9, 16, 17, 32, 33, 64, 65, 97, 128, 129, 191, 256, 257, 383, 512, 513, 769)
SWEEP_ROWS_LARGE = (1024, 1025, 2047, 3001, 4096)

CUBLAS = Goal(("cuBLAS",))
# The forms of a product: the type of A, and whether the weights are prepacked.
FP16, BF16, RAW = "fp16 A, prepacked", "bf16 A, prepacked", "NVFP4 A, raw weights"

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def random_nvfp4(
    shape: Sequence[int], device: torch.device, code_mask: int = 0xFF
) -> tuple[Tensor, Tensor]:
    """Codes and block scales for [..., rows, K]: random bits, and scales uniform in [0, 1)."""
    *rows, k = shape
    data = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device) & code_mask
    return data, torch.rand(*rows, k // 16, device=device).to(torch.float8_e4m3fn).view(torch.uint8)


def decode(data: Tensor, scales: Tensor) -> Tensor:
    """The exact values in fp16, by table and not by the library."""
    table = torch.tensor([*_E2M1, *(-x for x in _E2M1)], dtype=torch.float16, device=data.device)
    codes = torch.stack((data & 15, data >> 4), dim=-1).view(*scales.shape, 16)
    return (table[codes.int()] * scales.view(torch.float8_e4m3fn).half()[..., None]).flatten(-2)


def reference(a: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The fp64 product with one matrix, or the SiLU-gated product with two."""
    first, *rest = (a.double() @ w.double().mT for w in weights)
    return first * first.sigmoid() * rest[0] if rest else first


class Weights:
    """One random matrix, or two for a gate, as rotating sets in each contender's form."""

    def __init__(self, shape: tuple[int, ...], count: int, device: torch.device) -> None:
        self._parts = [random_nvfp4(shape, device) for _ in range(count)]
        self._sets = set_count(sum(x.nbytes for part in self._parts for x in part), device)
        self.decoded = [decode(*part) for part in self._parts]

    @cached_property
    def raw(self) -> list[list[NVFP4]]:
        return [
            [NVFP4(data.clone(), scales.clone()) for data, scales in self._parts]
            for _ in range(self._sets)
        ]

    @cached_property
    def prepacked(self) -> list[list[NVFP4]]:
        return [[NVFP4(*part).prepack() for part in self._parts] for _ in range(self._sets)]

    @cached_property
    def stacked(self) -> list[Tensor]:
        return [w for (w,) in rotation(torch.cat(self.decoded, dim=-2))]


shared_weights = lru_cache(maxsize=2)(Weights)


def activations(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Normal values, scaled so that the products are near 1, as a model's are."""
    return (torch.randn(*shape, device=device) / math.sqrt(shape[-1])).to(dtype)


def expect(a: Tensor, weights: Weights, dtype: torch.dtype) -> Expected:
    rows = sampled_rows(a.shape[-2], a.device, count=256)
    return Expected(reference(a[..., rows, :], weights.decoded), rows, -2, dtype)


def _product(weights: Weights) -> Callable[..., Tensor]:
    return tilefish.nvfp4_dual_gemm if len(weights.decoded) == 2 else tilefish.nvfp4_gemm


def prepacked_calls(a: Tensor, weights: Weights) -> list[Call]:
    sets = zip(copies(a, len(weights.prepacked)), weights.prepacked, strict=True)
    return [partial(_product(weights), x, *b) for x, b in sets]


def _raw_calls(data: Tensor, scales: Tensor, scale: float, weights: Weights) -> list[Call]:
    return [
        partial(_product(weights), NVFP4(data.clone(), scales.clone(), scale), *b)
        for b in weights.raw
    ]


def _cublas_calls(a: Tensor, weights: Weights) -> list[Call]:
    sets = list(zip(copies(a, len(weights.stacked)), weights.stacked, strict=True))
    if len(weights.decoded) == 1:
        return [partial(torch.matmul, x, w.mT) for x, w in sets]
    from .gate import silu_gate  # only this peer needs Triton

    return [partial(lambda x, w: silu_gate(x @ w), x, w.mT) for x, w in sets]


def race_gemm(
    a_shape: tuple[int, ...],
    n: int,
    matrices: int,
    forms: dict[str, tuple[Goal, Group | None]],
    options: Options,
) -> list[Row]:
    """A [..., M, K] against one matrix [..., N, K], or two and a gate, in the given forms."""
    device = options.device
    weights = shared_weights((*a_shape[:-2], n, a_shape[-1]), matrices, device)
    a = activations(a_shape, torch.float16, device)
    expected = expect(a, weights, a.dtype)
    contenders = [
        Contender(f"{OURS} {FP16}", partial(prepacked_calls, a, weights), expected),
        Contender("cuBLAS", partial(_cublas_calls, a, weights), expected),
    ]
    if BF16 in forms:
        a = a.bfloat16()
        calls = partial(prepacked_calls, a, weights)
        contenders.append(Contender(f"{OURS} {BF16}", calls, expect(a, weights, a.dtype)))
    if RAW in forms:
        codes, scale = random_nvfp4(a_shape, device), 2.0**-7
        expected = expect(decode(*codes).double() * scale, weights, torch.float16)
        calls = partial(_raw_calls, *codes, scale, weights)
        contenders.append(Contender(f"{OURS} {RAW}", calls, expected))
    flops = 2.0 * matrices * math.prod(a_shape) * n
    entries = [
        Entry(form, flops, [goal], f"{OURS} {form}", group) for form, (goal, group) in forms.items()
    ]
    return race(options, contenders, entries)


def race_grouped(counts: Sequence[int], n: int, k: int, options: Options) -> list[Row]:
    device = options.device
    weights = Weights((len(counts), n, k), 1, device)
    a = activations((sum(counts), k), torch.bfloat16, device)
    ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device=device)
    groups = zip(a.split(list(counts)), weights.decoded[0], strict=True)
    values = torch.cat([reference(x, [w]) for x, w in groups])
    expected = Expected(values, torch.arange(len(a), device=device), 0, a.dtype)

    def ours() -> list[Call]:
        sets = zip(copies(a, len(weights.prepacked)), weights.prepacked, strict=True)
        return [partial(tilefish.nvfp4_grouped_gemm, x, b, ends) for x, (b,) in sets]

    def peer() -> list[Call]:
        sets = rotation(a, weights.decoded[0].bfloat16())
        return [partial(torch._grouped_mm, x, w.mT, offs=ends) for x, w in sets]

    contenders = [Contender(OURS, ours, expected), Contender("grouped_mm", peer, expected)]
    entry = Entry(BF16, 2.0 * a.numel() * n, [Goal(("grouped_mm",))], group=GROUPED)
    return race(options, contenders, [entry])


def shape_text(m: int, n: int, k: int) -> str:
    return f"M {m}, N {n}, K {k}"


def _dual_job(m: int, n: int, k: int, forms: dict[str, tuple[Goal, Group | None]]) -> Job:
    return Job(shape_text(m, n, k), partial(race_gemm, (m, k), n, 2, forms))


NEAR_FP16 = Goal((f"{OURS} {FP16}",), bar=0.91), None  # at most 10% more time


def dual_jobs() -> Iterator[Job]:
    for shape in MAIN_SHAPES:
        yield _dual_job(
            *shape, {FP16: (CUBLAS, DUAL_PREPACKED), RAW: (CUBLAS, DUAL_RAW), BF16: NEAR_FP16}
        )


def small_jobs() -> Iterator[Job]:
    for m, n, k, bar, aim in (
        (1, 14336, 4096, 2.7, 3.3),
        (16, 14336, 4096, 2.7, 3.3),
        (1, 4096, 7168, 2.7, 3.3),
        (16, 4096, 7168, 2.7, 3.3),
        (64, 4096, 7168, 2.0, 2.7),
        (128, 4096, 7168, 1.6, 2.1),
        (4096, 4096, 7168, 0.95, 1.08),
    ):
        yield _dual_job(m, n, k, {FP16: (Goal(("cuBLAS",), bar, aim), None), BF16: NEAR_FP16})


def sweep_jobs() -> Iterator[Job]:
    for m in (*SWEEP_ROWS, *SWEEP_ROWS_LARGE):
        yield _dual_job(m, 4096, 7168, {FP16: (CUBLAS, None)})


def grouped_jobs() -> Iterator[Job]:
    for counts, n, k in GROUPED_SHAPES:
        title = f"{len(counts)} groups, {shape_text(sum(counts), n, k)}"
        yield Job(title, partial(race_grouped, counts, n, k))


def plain_jobs() -> Iterator[Job]:
    forms: dict[str, tuple[Goal, Group | None]] = {FP16: (CUBLAS, None), RAW: (CUBLAS, None)}
    for n, k in ((7168, 16384), (4096, 7168), (7168, 2048)):
        yield Job(f"GEMM, {shape_text(128, n, k)}", partial(race_gemm, (128, k), n, 1, forms))
    for n, k, batch in ((7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4)):
        title = f"GEMV, {shape_text(1, n, k)}, L {batch}"
        yield Job(title, partial(race_gemm, (batch, 1, k) if batch > 1 else (1, k), n, 1, forms))
