"""The suites. Each is a function that lists rows; nothing here needs PyTorch."""

from typing import NamedTuple


class Suite(NamedTuple):
    rows: str  # module:function
    kernels: str  # matches the names of the kernels that its times depend on


_ATTENTION, _SPARSE = "attention|merge|join", "bsr"
_GEMM = f"^(?!.*({_ATTENTION}|{_SPARSE}))"

SUITES = {
    "attention": Suite("suites.attention.rows:rows", _ATTENTION),
    "linear": Suite("suites.gemm.linear:rows", _GEMM),
    "experts": Suite("suites.gemm.experts:rows", _GEMM),
    "attention-small": Suite("suites.attention.rows:small_rows", _ATTENTION),
    "nvfp4-dual": Suite("suites.gemm.nvfp4:dual_rows", _GEMM),
    "nvfp4-grouped": Suite("suites.gemm.nvfp4:grouped_rows", _GEMM),
    "bsr": Suite("suites.sparse.rows:rows", _SPARSE),
    "bsr-sweep": Suite("suites.sparse.rows:sweep_rows", _SPARSE),
    "end-to-end": Suite("suites.layers.end_to_end:rows", f"^(?!.*{_SPARSE})"),
    "accuracy": Suite("suites.accuracy:rows", f"^(?!.*{_SPARSE})"),
    "eager": Suite("suites.attention.eager:rows", _ATTENTION),
    "attention-random": Suite("suites.attention.drawn:rows", _ATTENTION),
    "gemm-random": Suite("suites.gemm.drawn:rows", _GEMM),
    "bsr-random": Suite("suites.sparse.rows:drawn_rows", _SPARSE),
    "portable": Suite("suites.portable:rows", "^(?!.*sm90)"),
    "cpu": Suite("suites.cpu:rows", "^$"),
}
DRAWN = [name for name in SUITES if name.endswith("-random")]
HOPPER = [name for name in SUITES if name not in (*DRAWN, "portable", "cpu")]

# Means against one kind of peer: a group of rows, a form of Tilefish, and a pattern for the peers
# or another form of Tilefish.
COMPARISONS = {
    "linear": (
        ("all", "tilefish", "Marlin|Humming$"),
        ("512 tokens and up", "tilefish", "cuBLAS bf16"),
        ("all", "tilefish x FP8", "tilefish"),
        ("128 and 256 tokens", "tilefish x FP8", "cuBLASLt FP8"),
        ("512 tokens and up", "tilefish x FP8", "cuBLASLt FP8"),
        ("128 tokens and up", "tilefish x FP8", "Humming.*FP8"),
    ),
    "experts": (("uniform routing", "tilefish x FP8", "tilefish"),),
    "gemm-random": (
        ("linears", "tilefish", "Marlin|Humming$"),
        ("512 to 8192 tokens", "tilefish x FP8", "cuBLASLt FP8"),
    ),
}

# Released names, and the suites that took over their rows.
FORMER = {
    **dict.fromkeys(("attention-sweep", "attention-decode", "attention-varlen"), "attention"),
    **dict.fromkeys(("nvfp4-small", "nvfp4-sweep", "nvfp4-plain"), "linear"),
    "bsr-peers": "bsr",
}
