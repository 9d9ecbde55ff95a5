"""The line in vLLM's log that says which layers Tilefish took, which it left, and why."""

from collections import Counter
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import tilefish

from ._attention import TilefishAttention
from ._experts import TilefishExpertsMethod
from ._linear import TilefishLinearMethod
from ._mla import TilefishMLA
from ._settings import Settings


def _weights(module: Any, settings: Settings) -> tuple[bool, str, str] | None:
    method, kind = module.quant_method, "expert" if isinstance(module, RoutedExperts) else "linear"
    if isinstance(method, TilefishLinearMethod | TilefishExpertsMethod):
        gated = isinstance(method, TilefishLinearMethod) and method.activation is not None
        return True, "gated " * gated + kind, method.storage.dialect.name
    if type(method).__name__.startswith("Unquantized"):
        return None if isinstance(module, ParallelLMHead) else (False, kind, "not quantised")
    if not settings.weights:
        return False, kind, "TILEFISH_VLLM=attention"
    if isinstance(module, ParallelLMHead):
        return False, kind, "the output head"
    unknown = f"{type(method).__name__} is not for a 4-bit dialect that Tilefish reads"
    return False, kind, getattr(module, "tilefish_refusal", unknown)


def summary(model: nn.Module, settings: Settings, attention_refusals: set[str]) -> str:
    refused = ", ".join(sorted(attention_refusals)) or "the model names its own back end"
    counts: Counter[tuple[bool, str, str]] = Counter()
    for module in model.modules():
        if isinstance(module, Attention | MLAAttention):
            ours = isinstance(module.impl, TilefishAttention)
            why = refused if settings.attention else "TILEFISH_VLLM=weights"
            if isinstance(module.impl, TilefishMLA):
                counts[True, "attention", "MLA's decode"] += 1
            else:
                counts[ours, "attention", "" if ours else why] += 1
        elif isinstance(module, LinearBase | ParallelLMHead | RoutedExperts) and (
            found := _weights(module, settings)
        ):
            counts[found] += 1

    def listed(taken: bool) -> str:
        items = [
            f"{count} {kind} layer{'s' * (count > 1)}" + f" ({note})" * bool(note)
            for (ours, kind, note), count in sorted(counts.items())
            if ours == taken
        ]
        return ", ".join(items) or "nothing"

    return (
        f"Tilefish {tilefish.__version__}, {settings.precision} precision, took {listed(True)}; "
        f"left to vLLM {listed(False)}."
    )
