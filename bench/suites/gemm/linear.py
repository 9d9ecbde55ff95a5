"""The linear layers of Llama-3-8B and 70B in bf16, with 4-bit weights, at 1 to 8192 tokens.

In a gated row the peers run one GEMM over both matrices, and then a fused gate.
"""

from collections.abc import Iterator
from functools import partial

import torch
from harness.problem import (
    BF16,
    Call,
    Check,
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

from . import humming, marlin
from .weights import checks, gated, shared_weights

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
CUBLAS_FP8 = "cuBLASLt FP8"


class Linear:
    """x [M, K] times one matrix [N, K], or two and a SiLU gate. Methods make the contenders."""

    def __init__(
        self, m: int, n: int, k: int, gate: bool, device: torch.device, dtype: torch.dtype = BF16
    ) -> None:
        self.x, self.gate = torch.randn(m, k, device=device, dtype=dtype), gate
        self.w = shared_weights((n << gate, k), device)
        self.sets = max(2, set_count(self.w.nbytes, device))
        self.product = tilefish.nvfp4_dual_gemm if gate else tilefish.nvfp4_gemm
        self.flop, self.nbytes = 2 * m * self.w.n * k, self.w.nbytes + 2 * m * (k + n)

    def check(self, tolerance: float, mxfp4: bool) -> Check:
        rows = sample(len(self.x), 48, self.x.device)

        def reference() -> Tensor:
            y = self.x[rows].float() @ (self.w.mxfp4[2] if mxfp4 else self.w.values).float().T
            return gated(y) if self.gate else y

        return overall(reference, rows, tolerance)

    def problem(self, ours: Ours, peers: Peers, busy_sm: bool = False) -> Problem:
        work, own = (self.flop, self.nbytes), checks([*ours, *peers], self.check)
        return Problem(ours, peers, own[OURS], *work, self.sets, own, busy_sm=busy_sm)

    def ours(self, variant: str | None) -> Call:
        w, count = self.w, 1 + self.gate
        ws = w.kept(
            (OURS, count), lambda: [[p.prepack() for p in w.parts(count)] for _ in range(self.sets)]
        )
        return lambda i: self.product(self.x, *ws[i], variant=variant)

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

    def humming(self, bits: int, pdl: bool = False) -> Call:
        plan = humming.plan(self.w, bits, len(self.x), "dense", pdl)
        tensors = humming.repacked(self.w, bits)
        ws = self.w.kept(
            ("Humming's sets", bits),
            lambda: [{key: t.clone() for key, t in tensors.items()} for _ in range(self.sets)],
        )
        return self._then_gate(lambda i: humming.gemm(plan, ws[i], *humming.prepared(self.x, bits)))


def problem(m: int, n: int, k: int, gate: bool, device: torch.device) -> Problem:
    linear = Linear(m, n, k, gate, device)
    ours = {OURS: linear.ours}
    peers: Peers = {
        "cuBLAS bf16": linear.cublas,
        CUBLAS_FP8: linear.cublas_fp8,
        "Marlin": linear.marlin,
        **{name: partial(linear.humming, bits) for bits, name in humming.NAMES.items()},
        **({"Humming/dependent launch": partial(linear.humming, 16, True)} if m <= 512 else {}),
    }
    return linear.problem(ours, peers)


def beside_busy_sm(side: int, device: torch.device) -> Problem:
    linear = Linear(side, side, side, False, device)
    return linear.problem({OURS: linear.ours}, {}, busy_sm=True)


def rows(_: Options) -> Iterator[Row]:
    for name, (n, k, gate, tokens) in LINEARS.items():
        for m in tokens:
            group = next(title for most, title in GROUPS.items() if m <= most)
            yield Row(f"{name} M={m}", ("all", group), partial(problem, m, n, k, gate))
    yield Row("busy SM, 8192^3", ("beside a busy SM",), partial(beside_busy_sm, 8192))
