"""Quantising a 16-bit checkpoint while transformers loads it, one weight at a time."""

import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D
from transformers.core_model_loading import ConversionOps

from .. import Quantized, quantize
from ..nn import StackedForm, stacked_form
from ._config import TilefishConfig
from ._modules import is_linear, put_experts, put_linear, release, weight_shape

# Engines run each of these as one product, which has one global scale.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"),
)  # fmt: skip
_ROUTERS = ("gate", "router", "shared_expert_gate")


def _within(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _candidates(model: Any, skip: list[str]) -> Iterator[tuple[str, Any]]:
    """The language model's modules, without heads, routers and what transformers keeps wide."""
    modules = dict(model.named_modules())
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in modules):
            raise ValueError(f"skip has {pattern!r}; expected names of the model's modules")
    is_text = model.config.get_text_config() is model.config or model.config.is_encoder_decoder
    inside = set((model.base_model if is_text else model.get_decoder()).modules())
    inside.discard(model.get_output_embeddings())
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    wide = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    kept = [*skip, *(f"*.{name}" for name in (*wide, *_ROUTERS))]
    for name, module in modules.items():
        is_kept = f"{name}.weight" in tied or any(_within(name, pattern) for pattern in kept)
        if module in inside and not is_kept:
            yield name, module


class Rounding(ConversionOps):
    """One load. transformers hands `convert` each weight that `takes` asks for."""

    def __init__(self, model: Any, config: TilefishConfig) -> None:
        self._model, self._config = model, config
        self._forms: dict[str, StackedForm] = {}
        self._groups: dict[str, list[str]] = {}
        self._waiting: dict[str, Tensor] = {}
        self._done: dict[str, Quantized] = {}
        step, dense = 32 if config.format == "mxfp4" else 16, []
        for name, module in _candidates(model, config.skip):
            if is_linear(module) and weight_shape(module)[1] % step == 0:
                self._groups[f"{name}.weight"] = [f"{name}.weight"]
            elif is_linear(module) or isinstance(module, nn.Linear):
                dense.append(name)
            elif name.endswith("experts") and next(module.parameters(False), None) is not None:
                form = stacked_form(module)
                if form is None or form.hidden % step or form.inner % step:
                    dense.append(name)
                    continue
                self._forms[name] = form
                for part in (form.first, "down_proj"):
                    self._groups[f"{name}.{part}"] = [f"{name}.{part}"]
        if dense:
            warnings.warn(
                f"these stay dense, since their inputs are no multiple of {step}, or they are "
                f"subclasses of Linear or experts of an unknown form: {', '.join(dense)}",
                stacklevel=2,
            )
        if not self._groups:
            raise ValueError(f"model, a {type(model).__name__}, has no layer to quantise")
        if config.format == "nvfp4" and "global_scale" not in config.options:
            self._join_siblings()

    def _join_siblings(self) -> None:
        for key in (key for key in self._groups if key.endswith(".weight")):
            parent, _, child = key.removesuffix(".weight").rpartition(".")
            for names in (names for names in _SIBLINGS if child in names):
                keys = (f"{parent}.{name}.weight" for name in names)
                self._groups[key] = [x for x in keys if x in self._groups]

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(key.rpartition(".")[0] for key in self._groups))

    def takes(self, key: str) -> bool:
        return key in self._groups

    def _add(self, key: str, weight: Tensor) -> None:
        name, _, part = key.rpartition(".")
        module = self._model.get_submodule(name)
        if weight.shape != (expected := module.get_parameter(part).shape):
            raise ValueError(
                f"{key} holds {list(weight.shape)} values; the model has {list(expected)}"
            )
        if not torch.stack(weight.aminmax()).isfinite().all():
            raise ValueError(f"{key} is not finite")
        turned = self._forms[name].transposed if name in self._forms else isinstance(module, Conv1D)
        self._waiting[key] = weight.detach().mT if turned else weight.detach()
        release(module, part)
        group, options = self._groups[key], self._config.options
        if not all(x in self._waiting for x in group):
            return
        if len(group) > 1:
            largest = max(float(self._waiting[x].abs().max()) for x in group)
            options = options | {"global_scale": largest / (6 * 448) or 1.0}
        format: Any = self._config.format
        for x in group:
            self._done[x] = quantize(self._waiting.pop(x), format, **options)

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        for key in [key for key in input_dict if self.takes(key)]:
            weight = input_dict.pop(key)
            self._add(key, weight[0] if isinstance(weight, list) else weight)
            context["missing_keys"].discard(key)
        return input_dict

    def finish(self, precision: str) -> None:
        for key in self._groups:
            if key not in self._done and key not in self._waiting:  # transformers has made it
                self._add(key, self._model.get_parameter(key))
        for name in self.modules:
            if form := self._forms.get(name):
                weights = {
                    part.removesuffix("_proj"): self._done.pop(f"{name}.{part}")
                    for part in (form.first, "down_proj")
                }
                put_experts(self._model, name, form, weights, {}, precision)
            else:
                put_linear(self._model, name, self._done.pop(f"{name}.weight"), precision)
