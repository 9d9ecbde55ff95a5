"""The plug-in's environment variables, and the versions of vLLM that it accepts."""

import os
from typing import Literal, NamedTuple

# The hooks reach into vLLM, whose minor releases move them and change the layout of the cache.
TESTED_RELEASES = ("0.35",)


class Settings(NamedTuple):
    attention: bool
    weights: bool
    precision: Literal["exact", "fp8"]


def read_settings() -> Settings | None:
    if not (parts := os.environ.get("TILEFISH_VLLM")):
        return None
    if parts not in ("all", "attention", "weights"):
        raise ValueError(f"TILEFISH_VLLM is {parts!r}; expected all, attention or weights")
    precision = os.environ.get("TILEFISH_VLLM_PRECISION") or "exact"
    if precision not in ("exact", "fp8"):
        raise ValueError(f"TILEFISH_VLLM_PRECISION is {precision!r}; expected exact or fp8")
    return Settings(
        parts != "weights", parts != "attention", "fp8" if precision == "fp8" else "exact"
    )


def check_version(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED_RELEASES:
        tested = " or ".join(TESTED_RELEASES)
        raise RuntimeError(
            f"TILEFISH_VLLM is set and vLLM is {version}, but Tilefish is tested only with vLLM "
            f"{tested}. Install that, or unset TILEFISH_VLLM to run on vLLM's own kernels."
        )
