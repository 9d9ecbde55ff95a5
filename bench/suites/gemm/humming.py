"""Humming, vLLM's default for 4-bit weights on an H100.

With `bits` 16 it multiplies NVFP4 by bf16, and with 8 MXFP4 by FP8, after its own quantiser.
"""

import json
from functools import cache
from typing import Any, NamedTuple

import torch
from harness.problem import BF16, FP8, installed
from torch import Tensor

from .weights import Weights

NAMES = {16: "Humming", 8: "Humming MXFP4 x FP8"}
SILU: dict[str, Any] = {
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b",
}


class Plan(NamedTuple):
    layer_config: str
    compute_config: str
    tuning_config: str


@cache
def _layer(n: int, k: int, experts: int, bits: int) -> Any:
    schema = installed("humming.schema")
    scales = {"bs_dtype": "float8e8m0", "weight_scale_group_size": 32}
    if bits == 16:
        scales = {"bs_dtype": "float8e4m3", "weight_scale_group_size": 16}
        scales["weight_scale_2_type"] = "tensor"
    return installed("humming.transform").prepare_layer_config(
        n, k, schema.HummingWeightSchema(b_dtype="float4e2m1", **scales),
        schema.HummingInputSchema(a_dtype="float8e4m3") if bits == 8 else None, experts,
        pad_n_to_multiple=256, pad_k_to_multiple=128, torch_dtype=BF16,
    )  # fmt: skip


def plan(w: Weights, bits: int, m: int, kind: str, pdl: bool = False) -> Plan:
    """The kernel that Humming picks for m rows. Dependent launch is off by default."""
    layer = _layer(w.n, w.k, w.experts, bits)
    tuning = installed("humming.tune").get_heuristics_config(layer, m, gemm_type=kind)
    tuning = tuning | ({"use_pdl": True} if pdl else {})
    return Plan(layer.to_str(), json.dumps({"gemm_type": kind}), json.dumps(tuning))


def repacked(w: Weights, bits: int) -> dict[str, Tensor]:
    def make() -> Any:
        layer = _layer(w.n, w.k, w.experts, bits)
        if bits == 8:
            tensors = {"weight": w.mxfp4[0], "weight_scale": w.mxfp4[1].view(torch.float8_e8m0fnu)}
        else:
            tensors = {"weight": w.codes, "weight_scale": w.scales.view(FP8)}
            tensors["weight_scale_2"] = w.global_scale
        tensors["weight"] = tensors["weight"].view(torch.int32)
        return installed("humming.transform").transform_humming_tensors(layer, tensors)

    return dict(w.kept(NAMES[bits], make))


@cache
def _locks(device: torch.device) -> Tensor:
    count = installed("humming.ops").get_stream_k_locks_numel()
    return torch.zeros(count, dtype=torch.int32, device=device)


def gemm(
    plan: Plan, tensors: dict[str, Tensor], x: Tensor, scale: Tensor | None = None, **routing: Any
) -> Any:
    return installed("humming.ops").humming_gemm(
        **plan._asdict(), inputs=x, input_scale=scale, locks=_locks(x.device),
        weight=tensors["weight"], weight_scale=tensors["weight_scale"],
        weight_scale_2=tensors.get("weight_scale_2"), **routing,
    )  # fmt: skip


def prepared(x: Tensor, bits: int, **more: Any) -> tuple[Tensor, Tensor | None]:
    """Rows and their scales: quantised, gated or scattered in one pass."""
    if bits == 16 and not more:
        return x, None
    quantise = {"quant_mode": "dynamic_token", "quant_dtype": "float8e4m3"} if bits == 8 else {}
    out, _, scale = installed("humming.ops").process_input(x, **quantise, **more)
    return out, scale
