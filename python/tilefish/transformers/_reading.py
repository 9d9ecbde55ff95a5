"""Loading a 4-bit checkpoint.

transformers reads every tensor. Those of a quantised layer are renamed to buffers on the dense
module that they belong to, which is replaced once they are there.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .. import Quantized
from ..nn import StackedForm, stacked_form
from ._modules import is_linear, put_block_sparse, put_experts, put_linear, release, weight_shape
from ._stored import FOUR_BITS, UNNEEDED, Layer, refuse_strays

_UNUSED = "tilefish_unused"
_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "gate_up_proj": "gate_up"}
_ROLES |= {"w1": "gate", "w3": "up", "w2": "down"}
# Release 0.1 saved an expert's down projection with ".weight" twice.
_EXPERT = re.compile(rf"(.+?)(?:\.(\d+))?\.({'|'.join(_ROLES)})(?:\.weight){{0,2}}")


class _Place(NamedTuple):
    """Where a stored layer goes: a parameter, or a role among experts, perhaps of one expert."""

    module: str
    part: str
    expert: int | None = None


class _Lookup(WeightRenaming):
    """Renames by a table, since a pattern for each tensor would take quadratic time."""

    def __init__(self, table: Mapping[str, str]) -> None:
        super().__init__(_UNUSED, _UNUSED)
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.table.get(source_key, source_key), None


def _expect_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(found) != tuple(expected):
        name = name.removesuffix(".weight")
        raise ValueError(f"{name} holds {list(found)} values; the model has {list(expected)}")


def _roles(form: StackedForm) -> list[str]:
    return ["gate", "up", "down"] if form.gated else ["up", "down"]


class Reading:
    """One load of the `layers` of a checkpoint whose `tensors` are given on the meta device."""

    def __init__(self, model: Any, tensors: Mapping[str, Tensor], layers: list[Layer]) -> None:
        self._model, self._tensors, self._layers = model, tensors, layers
        self._slots = model.state_dict()
        self._held: dict[str, dict[_Place, Layer]] = defaultdict(dict)
        self._buffers: dict[str, dict[str, str]] = defaultdict(dict)
        self._forms: dict[str, StackedForm] = {}

    @property
    def modules(self) -> list[str]:
        return list(self._held)

    def _target(self, name: str) -> tuple[str, str | None]:
        """The model's name for a stored tensor, and the pattern of the converter that takes it."""
        prefix = self._model.base_model_prefix
        found = rename_source_key(name, self._renamings, self._converters, prefix, self._slots)
        if found[0] not in self._slots and name in self._slots:
            return name, None
        return found[0], found[1]

    def _renamed(self, name: str) -> str:
        return str(rename_source_key(name, self._renamings, [])[0])

    def _place(self, dense_name: str) -> _Place | None:
        target, pattern = self._target(dense_name)
        if target not in self._slots and dense_name.endswith(".weight.weight"):
            target, pattern = self._target(dense_name.removesuffix(".weight"))
        match = _EXPERT.fullmatch(dense_name) or _EXPERT.fullmatch(self._renamed(dense_name))
        if target in self._slots:
            module, _, part = target.rpartition(".")
            is_stack = self._slots[target].dim() == 3 and part in _ROLES
            if is_stack and match:
                return _Place(module, _ROLES[match[3]], int(match[2]) if match[2] else None)
            if pattern is not None:
                raise NotImplementedError(
                    f"{dense_name} is quantised, and transformers would have to split, join or "
                    f"reorder it to make {target}"
                )
            return _Place(module, _ROLES[part] if is_stack else part)
        if match:  # experts in a form that transformers has no converter for
            for owner in (match[1], f"{match[1].rpartition('.')[0]}.experts"):
                target = self._target(f"{owner}.down_proj")[0]
                if target in self._slots and (owner == match[1] or match[2]):
                    expert = int(match[2]) if match[2] else None
                    return _Place(target.rpartition(".")[0], _ROLES[match[3]], expert)
        return None

    def _hold(self, place: _Place, layer: Layer) -> None:
        if other := self._held[place.module].get(place):
            raise ValueError(f"{layer.names[0]} and {other.names[0]} are both the same weight")
        self._held[place.module][place] = layer

    def _hold_plain_experts(self, names: set[str]) -> None:
        """Experts' biases and 16-bit weights, where transformers cannot put them by itself."""
        for name in sorted(names):
            weight = re.sub(r"\.bias$", ".weight", name)
            if not (weight.endswith(".weight") and _EXPERT.fullmatch(weight)):
                continue
            target, pattern = self._target(name)
            if target in self._slots and (
                pattern is None or target.rpartition(".")[0] not in self._held
            ):
                continue
            if (place := self._place(weight)) and place.part in _ROLES.values():
                place = place if weight == name else place._replace(part=f"{place.part}_bias")
                self._hold(place, Layer(name, (name,), lambda x, n=name: x[n], "16-bit"))  # type: ignore[misc]
                names.remove(name)

    def _release(self, name: str, places: Mapping[_Place, Layer]) -> None:
        module, parts = self._model.get_submodule(name), {place.part for place in places}
        if not parts <= module._parameters.keys():
            if (form := stacked_form(module)) is None:
                raise NotImplementedError(
                    f"{name} is quantised, and Tilefish cannot compute a {type(module).__name__}: "
                    "its activation or its parameters are not those of tilefish.nn.Experts"
                )
            self._forms[name] = form
            biases = {f"{x}_proj_bias" for x in ("gate_up", "up", "down")}
            has_biases = any(part.endswith("_bias") for part in parts)
            parts = {form.first, "down_proj", *(biases & module._parameters.keys())} - (
                set() if has_biases else biases
            )
        tied = self._model.all_tied_weights_keys
        for part in parts:
            if f"{name}.{part}" in tied.values():
                raise NotImplementedError(f"{name}.{part} is quantised, and others are tied to it")
            tied.pop(f"{name}.{part}", None)
            release(module, part)

    def conversions(self, conversions: list[Any]) -> list[Any]:
        """Gives the model a buffer for each stored tensor, and adds the renaming that fills it."""
        self._renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self._converters = [x for x in conversions if isinstance(x, WeightConverter)]
        table, rest = {}, set(self._tensors)
        for layer in self._layers:
            rest.difference_update(layer.names)
            if place := self._place(layer.dense_name):  # else transformers reports it as unexpected
                self._hold(place, layer)
        for name in [
            x for x in rest if UNNEEDED.search(x) and self._target(x)[0] not in self._slots
        ]:
            table[self._renamed(name)] = _UNUSED
            rest.remove(name)
        self._hold_plain_experts(rest)
        targets = {name: self._target(name) for name in rest}
        strays = [name for name, (x, pattern) in targets.items() if pattern or x not in self._slots]
        refuse_strays(strays, self._tensors)
        for name, (target, _) in targets.items():
            codes = not self._tensors[name].is_floating_point()
            if codes and target in self._slots and self._slots[target].is_floating_point():
                raise ValueError(f"{name}_scale is missing, and {name} holds integers")

        for name, places in self._held.items():
            self._release(name, places)
            module, buffers = self._model.get_submodule(name), self._buffers[name]
            for stored in (x for layer in places.values() for x in layer.names):
                buffers[stored] = f"stored_{len(buffers)}"
                module.register_buffer(buffers[stored], self._tensors[stored])
                table[self._renamed(stored)] = f"{name}.{buffers[stored]}"
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        self._model._keys_to_ignore_on_load_unexpected = {*ignored, _UNUSED}
        return [*conversions, _Lookup(table)]

    def finish(self, precision: str) -> None:
        """Replaces one module at a time, so that only its weights are ever held twice."""
        decoded = []
        for name, places in self._held.items():
            module = self._model.get_submodule(name)
            # What transformers keeps in fp32, it has widened.
            tensors = {
                stored: module._buffers.pop(buffer).to(self._tensors[stored].dtype)
                for stored, buffer in self._buffers[name].items()
            }
            if name in self._forms:
                self._experts(name, tensors, precision)
                continue
            for place, layer in places.items():
                weight = layer.read(tensors)
                if isinstance(weight, Quantized) and is_linear(module):
                    _expect_shape(layer.dense_name, weight.shape, weight_shape(module))
                    put_linear(self._model, name, weight, precision)
                elif isinstance(weight, dict):
                    if not is_linear(module):
                        raise NotImplementedError(
                            f"{name} is block-sparse, and the model has a {type(module).__name__} "
                            "there; expected a Linear"
                        )
                    put_block_sparse(self._model, name, weight)
                else:
                    if isinstance(weight, Quantized):
                        weight = weight.dequantize()
                        decoded.append(name)
                    _expect_shape(layer.dense_name, weight.shape, getattr(module, place.part).shape)
                    _restore(module, place.part, weight)
        if decoded:
            warnings.warn(
                f"these are no plain linear layers, so they are decoded: {', '.join(decoded)}",
                stacklevel=2,
            )

    def _stack(self, name: str, role: str, tensors: Mapping[str, Tensor]) -> Any:
        """One role's weights or biases for all experts, or None if none is stored."""
        form, places = self._forms[name], self._held[name]
        matrix = role.removesuffix("_bias")
        rows = {"down": form.hidden, "gate_up": 2 * form.inner}.get(matrix, form.inner)
        k = form.inner if matrix == "down" else form.hidden
        shape = (rows, k) if role == matrix else (rows,)
        if layer := places.get(_Place(name, role)):
            whole: Any = layer.read(tensors)
            is_turned = form.transposed and layer.format == "fp8"
            whole = whole.mT if is_turned else whole
            _expect_shape(layer.dense_name, whole.shape, (form.experts, *shape))
            return whole
        layers = {place.expert: layer for place, layer in places.items() if place.part == role}
        if not layers:
            return None
        if odd := layers.keys() ^ set(range(form.experts)):
            raise ValueError(
                f"{name} has {form.experts} experts, and the {role} projection of expert "
                f"{min(x or 0 for x in odd)} is missing or has no place"
            )
        each: list[Any] = [layers[expert].read(tensors) for expert in range(form.experts)]
        for expert, x in enumerate(each):
            _expect_shape(layers[expert].dense_name, x.shape, shape)
        return Quantized.stack(each) if isinstance(each[0], Quantized) else torch.stack(each)

    def _experts(self, name: str, tensors: Mapping[str, Tensor], precision: str) -> None:
        form, module, places = self._forms[name], self._model.get_submodule(name), self._held[name]
        formats = {x.format for place, x in places.items() if not place.part.endswith("_bias")}
        if 0 < len(formats & FOUR_BITS) < len(formats):
            raise NotImplementedError(
                f"{name} mixes {' and '.join(sorted(formats))}; expected all of a layer's experts "
                "in 4 bits, or none"
            )
        parts = {place.part for place in places}
        roles = ["gate_up", "down"] if "gate_up" in parts else _roles(form)
        if extra := parts - {*roles, *(f"{role}_bias" for role in roles)}:
            raise ValueError(f"{name} has no place for a {min(extra)} projection")
        weights = {role: self._stack(name, role, tensors) for role in roles}
        if missing := [role for role, x in weights.items() if x is None]:
            raise ValueError(f"{name}'s quantised {missing[0]} projection is missing")
        biases = {
            role: self._stack(name, f"{role}_bias", tensors).to(module.down_proj.dtype)
            for role in roles
            if f"{role}_bias" in parts
        }
        if biases and len(biases) < len(roles) and hasattr(module, "down_proj_bias"):
            raise ValueError(f"{name}'s {min({*roles} - {*biases})} bias is missing")
        if formats & FOUR_BITS:
            put_experts(self._model, name, form, weights, biases, precision)
            return
        for suffix, stacks in (("", weights), ("_bias", biases)):
            if "gate" in stacks:
                pair = stacks.pop("gate"), stacks.pop("up")
                stacks["gate_up"] = torch.stack(pair, 2 if form.interleaved else 1).flatten(1, 2)
            for role, x in stacks.items():
                _restore(
                    module, f"{role}_proj{suffix}", x.mT if form.transposed and not suffix else x
                )


def _restore(module: nn.Module, name: str, value: Tensor) -> None:
    value = value.to(getattr(module, name).dtype).contiguous()
    setattr(module, name, nn.Parameter(value, requires_grad=False))
