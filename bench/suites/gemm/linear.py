"""The linear layers of Llama-3 and other models in bf16, with 4-bit weights, at 1 to 8192 tokens.

In a gated row the peers run one GEMM over both matrices, and then a fused gate.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product

import torch
from harness.problem import (
    BF16,
    Call,
    Check,
    Job,
    Options,
    Ours,
    Peers,
    Problem,
    Row,
    copies,
    installed,
    overall,
    sample,
    set_count,
)
from harness.record import OURS
from torch import Tensor

import tilefish
from tilefish._quantized import PREPACKED_V1

from . import humming, marlin
from .weights import EXACT, MXFP4_FP8, NVFP4_FP8, Form, checks, gated, shared_weights

TOKENS = (1, 16, 32, 64, 128, 256, 512, 2048, 8192)
LINEARS = {  # N, K, gated, tokens
    "8b-qkv": (6144, 4096, False, TOKENS),
    "8b-o": (4096, 4096, False, TOKENS),
    "8b-gateup": (14336, 4096, True, TOKENS),
    "8b-down": (4096, 14336, False, TOKENS),
    "70b-tp2-gateup": (14336, 8192, True, (1, 64, 256, 2048)),
    "70b-tp2-down": (8192, 14336, False, (1, 64, 256, 2048)),
    "seed-4096x7168": (4096, 7168, True, (256, 512)),
    "seed-3072x4096": (3072, 4096, True, (256,)),
    "seed-3072x7168": (3072, 7168, True, (512,)),
}
GROUPS = {  # by their most tokens
    32: "1 to 32 tokens",
    64: "64 tokens",
    256: "128 and 256 tokens",
    8192: "512 tokens and up",
}
# Rows for the other formats, whose peer is Humming in the same format and precision.
FORMATS = {"MXFP4": (Form("MXFP4"), MXFP4_FP8), "INT4": (Form("INT4"),)}
FORMAT_LINEARS, FORMAT_TOKENS = ("8b-gateup", "8b-down"), (1, 32, 256, 2048)
OTHER_LINEARS = {  # N, K, gated
    "gptoss-down": (2880, 2880, False),
    "qwen2-7b-gateup": (18944, 3584, True),
    "qwen2-7b-down": (3584, 18944, False),
    "qwen2-14b-o": (5120, 5120, False),
}
ODD_TOKENS = (7, 129, 333, 777, 3001)
CUBLAS, CUBLAS_FP8 = "cuBLAS bf16", "cuBLASLt FP8"


class Linear:
    """x [M, K] times one matrix [N, K], or two and a SiLU gate. Methods make the contenders."""

    def __init__(
        self, m: int, n: int, k: int, gate: bool, device: torch.device, dtype: torch.dtype = BF16
    ) -> None:
        self.x, self.gate = torch.randn(m, k, device=device, dtype=dtype), gate
        self.w = shared_weights((n << gate, k), device)
        self.sets = max(2, set_count(self.w.nbytes, device))
        self.flop, self.row_bytes = 2 * m * self.w.n * k, 2 * m * (k + n)

    def check(self, tolerance: float, format: str) -> Check:
        rows = sample(len(self.x), 48, self.x.device)

        def reference() -> Tensor:
            y = self.x[rows].float() @ self.w.stored(format).values.float().T
            return gated(y) if self.gate else y

        return overall(reference, rows, tolerance)

    def problem(
        self, ours: Ours, peers: Peers, format: str = "NVFP4", busy_sm: bool = False
    ) -> Problem:
        own, nbytes = checks([*ours, *peers], self.check), self.w.bytes_in(format) + self.row_bytes
        first = own[next(iter(ours))]
        return Problem(ours, peers, first, self.flop, nbytes, self.sets, own, busy_sm=busy_sm)

    def ours(self, variant: str | None, form: Form = EXACT) -> Call:
        return self._gemm(self.w.prepacks(1 + self.gate, form.format, self.sets), variant, form)

    def ours_in_version_1(self, variant: str | None) -> Call:
        """As stored by an earlier release. No public call makes that layout."""
        parts = self.w.parts(1 + self.gate)
        ws = [[part._repack(PREPACKED_V1) for part in parts] for _ in range(self.sets)]
        return self._gemm(ws, variant, EXACT)

    def _gemm(self, ws: list[list[tilefish.Quantized]], variant: str | None, form: Form) -> Call:
        gemm = partial(tilefish.gemm, self.x, precision=form.precision, variant=variant)
        return lambda i: gemm(ws[i][0], b2=ws[i][1] if self.gate else None)

    def _then_gate(self, product: Call) -> Call:
        if not self.gate:
            return product
        gate = installed("suites.gemm.glue").silu_mul if self.x.is_cuda else gated
        return lambda i: gate(product(i))

    def cublas(self, dtype: torch.dtype = BF16) -> Call:
        x, ws = self.x.to(dtype), self.w.kept(dtype, lambda: self._dense(dtype))
        return self._then_gate(lambda i: x @ ws[i].T)

    def _dense(self, dtype: torch.dtype) -> list[Tensor]:
        return copies(self.w.values.to(dtype), self.sets)

    def cublas_fp8(self) -> Call:
        """One scale for each tensor, and a static quantiser, which is the cheapest kind."""
        x, w, to_fp8 = self.x, self.w, installed("suites.gemm.glue").to_fp8
        ws = w.kept(CUBLAS_FP8, lambda: copies(w.fp8[0], self.sets))
        scales = torch.tensor(1 / 32, device=x.device), w.fp8[1]
        return self._then_gate(
            lambda i: torch._scaled_mm(
                to_fp8(x, 32.0), ws[i].T, *scales, out_dtype=BF16, use_fast_accum=True
            )
        )

    def marlin(self) -> Call:
        return self._then_gate(marlin.product(self.x, self.w, self.sets))

    def _humming(self, kernel: humming.Kernel) -> Call:
        plan, form = kernel.plan(), kernel.form
        tensors = humming.repacked(self.w, form)
        ws = self.w.kept(
            ("Humming's sets", form),
            lambda: [{key: t.clone() for key, t in tensors.items()} for _ in range(self.sets)],
        )
        return self._then_gate(lambda i: humming.gemm(plan, ws[i], *humming.prepared(self.x, form)))

    def hummings(self, *forms: Form) -> Peers:
        return {
            kernel.form.named(humming.NAME) + "/dependent launch" * kernel.pdl: partial(
                self._humming, kernel
            )
            for kernel in _humming_kernels(len(self.x), self.w.n, self.w.k, forms)
        }


def _humming_kernels(m: int, n: int, k: int, forms: Iterable[Form]) -> Iterator[humming.Kernel]:
    for form in forms:
        yield humming.Kernel(n, k, 0, form, m)
        if m <= 512 and form.precision == "exact":  # it can only matter to a short call
            yield humming.Kernel(n, k, 0, form, m, pdl=True)


def compiles(m: int, n: int, k: int, *forms: Form) -> list[Job]:
    quantisers = [humming.Preparation(k, form) for form in forms if form.precision == "fp8"]
    return [*quantisers, *_humming_kernels(m, n, k, forms)]


def problem(m: int, n: int, k: int, gate: bool, device: torch.device) -> Problem:
    linear = Linear(m, n, k, gate, device)
    ours = {form.named(OURS): partial(linear.ours, form=form) for form in (EXACT, NVFP4_FP8)}
    peers: Peers = {
        CUBLAS: linear.cublas,
        CUBLAS_FP8: linear.cublas_fp8,
        "Marlin": linear.marlin,
        **linear.hummings(*humming.FORMS),
    }
    return linear.problem(ours, peers)


def in_format(format: str, m: int, n: int, k: int, gate: bool, device: torch.device) -> Problem:
    linear, forms = Linear(m, n, k, gate, device), FORMATS[format]
    ours = {form.named(OURS): partial(linear.ours, form=form) for form in forms}
    return linear.problem(ours, linear.hummings(*forms), format)


def against_cublas(m: int, n: int, k: int, gate: bool, device: torch.device) -> Problem:
    linear = Linear(m, n, k, gate, device)
    return linear.problem({OURS: linear.ours}, {CUBLAS: linear.cublas})


def in_version_1(m: int, n: int, k: int, gate: bool, device: torch.device) -> Problem:
    linear = Linear(m, n, k, gate, device)
    return linear.problem({OURS: linear.ours_in_version_1}, {CUBLAS: linear.cublas})


def beside_busy_sm(side: int, device: torch.device) -> Problem:
    linear = Linear(side, side, side, False, device)
    return linear.problem({OURS: linear.ours}, {}, busy_sm=True)


def rows(_: Options) -> Iterator[Row]:
    for name, (n, k, gate, tokens) in LINEARS.items():
        for m in tokens:
            group = next(title for most, title in GROUPS.items() if m <= most)
            groups = "all", group, *["128 tokens and up"] * (m >= 128)
            jobs = compiles(m, n << gate, k, *humming.FORMS)
            yield Row(f"{name} M={m}", groups, partial(problem, m, n, k, gate), jobs)
        for format, m in product(FORMATS, FORMAT_TOKENS * (name in FORMAT_LINEARS)):
            make = partial(in_format, format, m, n, k, gate)
            jobs = compiles(m, n << gate, k, *FORMATS[format])
            yield Row(f"{name} {format} M={m}", ("other formats",), make, jobs)
        for m in FORMAT_TOKENS * (name in FORMAT_LINEARS):
            make = partial(in_version_1, m, n, k, gate)
            yield Row(f"{name} prepack 1 M={m}", ("prepack version 1",), make)
    for (name, shape), m in product(OTHER_LINEARS.items(), ODD_TOKENS):
        yield Row(f"{name} M={m}", ("other shapes",), partial(against_cublas, m, *shape))
    yield Row("busy SM, 8192^3", ("beside a busy SM",), partial(beside_busy_sm, 8192))
