"""Humming, vLLM's default for 4-bit weights on an H100. In FP8 it runs its own quantiser."""

import json
from functools import cache
from typing import Any, NamedTuple

import torch
from harness.problem import BF16, FP8, installed
from torch import Tensor

from .weights import EXACT, INT4_GROUP, MXFP4_FP8, Form, Weights

NAME = "Humming"
FORMS = (EXACT, MXFP4_FP8)  # it cannot multiply NVFP4 in FP8
_SCHEMAS = {  # the types of codes and scales, the group, and the second scale
    "NVFP4": ("float4e2m1", "float8e4m3", 16, "tensor"),
    "MXFP4": ("float4e2m1", "float8e8m0", 32, None),
    "INT4": ("uint4", None, INT4_GROUP, None),
}
SILU: dict[str, Any] = {
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b",
}


class Plan(NamedTuple):
    layer_config: str
    compute_config: str
    tuning_config: str


@cache
def _layer(n: int, k: int, experts: int, form: Form) -> Any:
    schema, (codes, scales, group, second) = installed("humming.schema"), _SCHEMAS[form.format]
    weights = schema.HummingWeightSchema(
        b_dtype=codes, bs_dtype=scales, weight_scale_group_size=group, weight_scale_2_type=second
    )
    inputs = schema.HummingInputSchema(a_dtype="float8e4m3") if form.precision == "fp8" else None
    return installed("humming.transform").prepare_layer_config(
        n, k, weights, inputs, experts,
        pad_n_to_multiple=256, pad_k_to_multiple=128, torch_dtype=BF16,
    )  # fmt: skip


class Kernel(NamedTuple):
    """The GEMM that Humming picks for m rows. Calling it compiles it."""

    n: int
    k: int
    experts: int
    form: Form
    m: int
    kind: str = "dense"
    pdl: bool = False  # dependent launch, which is off by default

    def plan(self) -> Plan:
        layer = _layer(self.n, self.k, self.experts, self.form)
        tuning = installed("humming.tune").get_heuristics_config(layer, self.m, gemm_type=self.kind)
        tuning = tuning | ({"use_pdl": True} if self.pdl else {})
        return Plan(layer.to_str(), json.dumps({"gemm_type": self.kind}), json.dumps(tuning))

    def __call__(self) -> None:
        installed("humming.kernel.humming").HummingKernel.prepare_kernels(*self.plan())


def repacked(w: Weights, form: Form) -> dict[str, Tensor]:
    def make() -> Any:
        layer = _layer(w.n, w.k, w.experts, form)
        codes, scales, _ = w.stored(form.format)
        kind = {"NVFP4": FP8, "MXFP4": torch.float8_e8m0fnu, "INT4": BF16}[form.format]
        tensors = {"weight": codes.view(torch.int32), "weight_scale": scales.view(kind)}
        if form.format == "NVFP4":
            tensors["weight_scale_2"] = w.global_scale
        return installed("humming.transform").transform_humming_tensors(layer, tensors)

    return dict(w.kept((NAME, form), make))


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


def prepared(x: Tensor, form: Form, **more: Any) -> tuple[Tensor, Tensor | None]:
    """Rows and their scales: quantised, gated or scattered in one pass."""
    fp8 = form.precision == "fp8"
    if not fp8 and not more:
        return x, None
    quantise = {"quant_mode": "dynamic_token", "quant_dtype": "float8e4m3"} if fp8 else {}
    out, _, scale = installed("humming.ops").process_input(x, **quantise, **more)
    return out, scale


class Preparation(NamedTuple):
    """A use of `prepared`. Calling it compiles it."""

    width: int
    form: Form
    gated: bool = False
    top: int = 0  # if it scatters, the copies of each row

    def __call__(self) -> None:
        places = torch.arange(self.top, dtype=torch.int32, device="cuda")[None]
        scatter = {"layout": "scatter", "scatter_idx": places} if self.top else {}
        x = torch.ones(1, self.width, dtype=BF16, device="cuda")
        prepared(x, self.form, **(SILU if self.gated else scatter))
