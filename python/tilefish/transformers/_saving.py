"""Saving a model with 4-bit layers as a standard checkpoint.

NVFP4 is written as ModelOpt does, gpt-oss's MXFP4 experts as its makers do, and all else as
compressed-tensors does.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .. import INT4, NVFP4, Quantized, dialects
from ..nn import Experts, LinearPart, QuantizedLinear
from ._quantizer import Quantizer

Parts = dict[str, Tensor]

_E4M3 = torch.float8_e4m3fn
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_COMPRESSED = {
    "nvfp4": dialects.COMPRESSED_NVFP4,
    "mxfp4": dialects.COMPRESSED_MXFP4,
    "int4": dialects.COMPRESSED_INT4,
}


def _four_bit_modules(model: nn.Module) -> Iterator[tuple[str, QuantizedLinear | Experts]]:
    for name, module in model.named_modules():
        module = module.layer() if isinstance(module, LinearPart) else module
        if isinstance(module, QuantizedLinear | Experts):
            yield name, module


def _divisor(factor: Tensor) -> Tensor:
    """The fp32 number whose reciprocal is nearest to `factor`, which it is if it was read so."""
    guess = factor.reciprocal().reshape(1)
    near = torch.cat([guess, guess.nextafter(guess * 0), guess.nextafter(guess * 2)])
    return near[(near.reciprocal() - factor).abs().argmin()].reshape(1)


def _words(nibbles: Tensor) -> Tensor:
    """uint8 [rows, groups] as int32 [rows / 8, groups]."""
    padded = nn.functional.pad(nibbles.T, (0, -len(nibbles) % 8))
    pairs = (padded[:, ::2] | padded[:, 1::2] << 4).flatten()
    return pairs.view(torch.int32).view(len(padded), -1).T.contiguous()


def _compressed(name: str, format: str, parts: Parts) -> Parts:
    codes, factor = parts.pop("weight"), parts.pop("weight_scale_2")
    if format == "nvfp4":
        return parts | {"weight_packed": codes, "weight_global_scale": _divisor(factor)}
    if factor != 1:
        raise NotImplementedError(
            f"{name} has the global scale {float(factor)}, for which {format.upper()} checkpoints "
            "have no place; expected 1"
        )
    if format == "mxfp4":
        return parts | {"weight_packed": codes}
    if "weight_zero_point" in parts:
        parts["weight_zero_point"] = _words(parts["weight_zero_point"])
    shape = torch.tensor([len(codes), 2 * codes.shape[1]])
    return parts | {"weight_packed": codes.view(torch.int32), "weight_shape": shape}


def _weight_settings(matrix: Quantized, has_zeros: bool) -> dict[str, Any]:
    """A config group's `weights`."""
    settings = {"num_bits": 4, "dynamic": False, "symmetric": not has_zeros}
    if isinstance(matrix, INT4):
        strategy = "group" if matrix.group_size else "channel"
        return settings | {"type": "int", "strategy": strategy, "group_size": matrix.group_size}
    if isinstance(matrix, NVFP4):
        own = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": str(_E4M3)}
    else:
        own = {"strategy": "group", "group_size": 32, "scale_dtype": str(torch.uint8)}
    return settings | {"type": "float", **own}


def _expert_words(model: Any) -> tuple[str, ...]:
    """What this architecture's checkpoints call an expert's three layers."""
    patterns = (x for rule in get_model_conversion_mapping(model) for x in rule.source_patterns)
    is_mixtral = any(re.search(r"experts.*\*\W+w1", pattern) for pattern in patterns)
    return ("w1", "w3", "w2") if is_mixtral else _PROJECTIONS


def _undoing(model: Any, kind: Any) -> list[Any]:
    """The rules of this kind by which transformers gives a checkpoint its architecture's form."""
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
    return [x.reverse_transform() for x in reversed(rules) if isinstance(x, kind)]


def _would_be_joined(model: Any) -> bool:
    """Whether that form joins or reorders a 4-bit layer, which would scramble its codes."""
    rules = _undoing(model, WeightConverter)
    names = (name for name, x in _four_bit_modules(model) if isinstance(x, QuantizedLinear))
    return any(rename_source_key(f"{name}.weight", [], rules)[1] for name in names)


def _interleaved(gate: Parts, up: Parts) -> Parts | None:
    """gpt-oss's `gate_up_proj`, if gate and up can share their global scales."""
    factor = gate["weight_scale_2"]
    if gate.keys() != up.keys() or not factor.equal(up["weight_scale_2"]):
        return None
    both = {}
    for part, x in gate.items():
        if x is factor:
            continue
        held = torch.uint8 if x.dtype == _E4M3 else x.dtype  # PyTorch 2.5 cannot stack FP8
        pair = torch.stack([x.view(held), up[part].view(held)], 2)
        both[part] = pair.flatten(1, 2).view(x.dtype)
    return both | {"weight_scale_2": factor}


class _Writer:
    """It writes the values of `state`, or with none, the modules' own."""

    def __init__(self, model: Any, state: Mapping[str, Tensor] | None) -> None:
        self.model, self.state, self.modules = model, state, dict(_four_bit_modules(model))
        self.tensors: dict[str, Tensor] = {}
        self.groups: dict[str, dict[str, Any]] = {}
        self.uneven: list[str] = []  # INT4 layers whose last group is short
        self.is_gpt_oss = model.config.get_text_config().model_type == "gpt_oss"
        held = [x for m in self.modules.values() for x in m.modules() if hasattr(x, "matrix")]
        matrices: list[Any] = [x.matrix for x in held]
        formats = {matrix.format for matrix in matrices}
        only_experts = all(isinstance(module, Experts) for module in self.modules.values())
        unscaled = all((matrix.global_scale == 1).all() for matrix in matrices)
        if state is not None:
            unscaled = all((x == 1).all() for key, x in state.items() if key.endswith("_scale_2"))
        self.method = "compressed-tensors"
        if formats == {"nvfp4"}:
            self.method = "modelopt"
        elif formats == {"mxfp4"} and self.is_gpt_oss and only_experts and unscaled:
            self.method = "mxfp4"

    def parts(self, name: str, held: Any) -> Parts:
        """A module's weight in the plain layout, on the CPU so that the device needs no room."""
        parts = {}
        for part, own in held.state_dict().items():
            x = own if self.state is None else self.state.get(f"{name}.{part}")
            if x is None or x.shape != own.shape or (x.dtype != own.dtype and part != "bias"):
                raise ValueError(
                    f"state_dict lacks {name}.{part} as {own.dtype} {list(own.shape)}; expected "
                    "the state of the model's 4-bit modules"
                )
            parts[part] = x.cpu()
        return parts

    def layer(self, name: str, matrix: Quantized, parts: Parts) -> None:
        weights = _weight_settings(matrix, "weight_zero_point" in parts)
        group: dict[str, Any] = {"weights": weights, "input_activations": None, "targets": []}
        if matrix.shape[-1] % (weights["group_size"] or 1):
            self.uneven.append(name)
        if self.method == "compressed-tensors":
            parts = _compressed(name, matrix.format, parts)
            group["format"] = _COMPRESSED[matrix.format].schemes[0]
        self.groups.setdefault(repr(weights), group)["targets"].append(name)
        self.tensors |= {f"{name}.{part}": x for part, x in parts.items()}

    def stack(self, name: str, parts: Parts) -> None:
        codes, scales, factors = parts["weight"], parts["weight_scale"], parts["weight_scale_2"]
        tensors: tuple[Tensor, ...]
        if self.method == "mxfp4":
            names, tensors = dialects.GPT_OSS.names(name), (codes.unflatten(-1, (-1, 16)), scales)
        else:
            factors = factors[0].clone() if len(factors.unique()) == 1 else factors
            names, tensors = dialects.MODELOPT_STACKED.names(name), (codes.mT, scales.mT, factors)
        self.tensors |= {key: x.contiguous() for key, x in zip(names, tensors, strict=True)}
        if "bias" in parts:
            self.tensors[f"{name}_bias"] = parts["bias"]

    def experts(self, name: str, experts: Experts, words: tuple[str, ...]) -> None:
        held = {x: getattr(experts, x) for x in _PROJECTIONS if getattr(experts, x) is not None}
        parts = {x: self.parts(f"{name}.{x}", weight) for x, weight in held.items()}
        # ModelOpt stacks Llama 4's too, but vLLM reads those only under one global scale for all.
        stacks = self.is_gpt_oss and self.method != "compressed-tensors"
        if stacks and (both := _interleaved(parts["gate_proj"], parts["up_proj"])):
            self.stack(f"{name}.gate_up_proj", both)
            self.stack(f"{name}.down_proj", parts["down_proj"])
            return
        for projection, word in zip(_PROJECTIONS, words, strict=True):
            for expert in range(experts.num_experts if projection in held else 0):
                own = {part: x[expert].clone() for part, x in parts[projection].items()}
                self.layer(f"{name}.{expert}.{word}", held[projection].matrix, own)

    def spellings(self, names: list[str]) -> list[str]:
        """Modules' names in the model, and in a checkpoint with its architecture's own names."""
        undone = _undoing(self.model, WeightRenaming)
        stored = (rename_source_key(f"{name}.weight", undone, [])[0] for name in names)
        return sorted({*names, *(name.removesuffix(".weight") for name in stored)})

    def settings(self, dense: list[str]) -> dict[str, Any]:
        if self.method == "mxfp4":
            return {"quant_method": "mxfp4", "modules_to_not_convert": self.spellings(dense)}
        groups = list(self.groups.values())
        for group in groups:
            group["targets"] = self.spellings(group["targets"]) if groups[1:] else ["Linear"]
        common = {
            "quant_method": self.method,
            "ignore": self.spellings(dense),
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        }
        if self.method == "modelopt":
            return common | {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        formats = {group["format"] for group in groups}
        format = formats.pop() if len(formats) == 1 else "mixed-precision"
        return common | {"format": format, "quantization_status": "compressed"}


def _prefixes(name: str) -> set[str]:
    """Those of every module that holds this name, from the model's own empty one."""
    return {name[: dot.end()] for dot in re.finditer(r"^|\.", name)}


def _dense_state(model: nn.Module, skipped: set[str]) -> dict[str, Tensor]:
    """The state of all but the skipped modules, whose own would be a copy of their weights."""
    state: dict[str, Tensor] = {}
    holders = {prefix for name in skipped for prefix in _prefixes(name)}

    def collect(module: nn.Module, prefix: str) -> None:
        if prefix not in holders:
            module.state_dict(destination=state, prefix=prefix)
        elif prefix not in skipped:
            module._save_to_state_dict(state, prefix, False)
            for name, child in module._modules.items():
                if child is not None:
                    collect(child, f"{prefix}{name}.")

    collect(model, "")
    return state


def _checkpoint_of(model: Any, given: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to save, and the `quantization_config` that describes them."""
    writer, words = _Writer(model, given), _expert_words(model)
    for name, module in writer.modules.items():
        if isinstance(module, Experts):
            writer.experts(name, module, words)
        else:
            writer.layer(name, module.matrix, writer.parts(name, module))
    if writer.uneven:
        warnings.warn(
            f"only Tilefish can load this checkpoint, since group_size does not divide the inputs "
            f"of {len(writer.uneven)} layers, such as {writer.uneven[0]}",
            stacklevel=3,
        )
    skipped = {f"{name}." for name in writer.modules}
    if given is None:
        state = _dense_state(model, skipped)
    else:
        state = {name: x for name, x in given.items() if skipped.isdisjoint(_prefixes(name))}
    dense = {name.rpartition(".")[0] for name, x in state.items() if x.dim() > 1}
    for name in [name for name in dense if f"{name}.weight" not in state]:
        if state.get(f"{name}.down_proj", torch.empty(0)).dim() == 3:  # engines ask for its layers
            count = len(state[f"{name}.down_proj"])
            dense.update(f"{name}.{expert}.{word}" for expert in range(count) for word in words)
    return state | writer.tensors, writer.settings(sorted(dense))


def _is_whole(model: nn.Module, state: Mapping[str, Tensor] | None) -> bool:
    """A caller's state may be only a part, or of another form. That is written as it is given."""
    return state is None or all(
        f"{name}.{'down_proj.' * isinstance(module, Experts)}weight_scale_2" in state
        for name, module in _four_bit_modules(model)
    )


@contextmanager
def _superseding(folder: Path, variant: str | None) -> Iterator[None]:
    """transformers removes an earlier save's shards, but not its one file or its index.

    Loaders would prefer the old file to the new shards, or follow the old index.
    """
    tag = f".{variant}" if variant else ""
    files = folder / f"model{tag}.safetensors", folder / f"model.safetensors.index{tag}.json"
    before = {file: file.stat().st_mtime_ns for file in files if file.exists()}
    yield
    after = {file: file.stat().st_mtime_ns for file in files if file.exists()}
    if after.items() - before.items():  # one was written, which on another rank may not be so
        for file, _ in after.items() & before.items():
            file.unlink(missing_ok=True)


def saving_ours(save: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `save_pretrained`. A quantiser's hook would miss models converted after loading."""

    @wraps(save)
    def wrapper(
        model: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        as_given = getattr(model, "_hf_peft_config_loaded", False)
        quantizer = getattr(model, "hf_quantizer", None)
        is_foreign = quantizer is not None and not isinstance(quantizer, Quantizer)
        is_dense = next(_four_bit_modules(model), None) is None
        if as_given or is_foreign or is_dense or not _is_whole(model, state_dict):
            return save(model, save_directory, is_main_process, state_dict, *args, **kwargs)
        tensors, settings = _checkpoint_of(model, state_dict)
        if _would_be_joined(model):
            kwargs["save_original_format"] = False
        config = vars(model.config)
        own = config.get("quantization_config")
        config["quantization_config"], model.hf_quantizer = settings, None
        try:
            with _superseding(Path(save_directory), kwargs.get("variant")):
                return save(model, save_directory, is_main_process, tensors, *args, **kwargs)
        finally:
            del config["quantization_config"], model.hf_quantizer
            if own is not None:
                config["quantization_config"] = own
            if quantizer is not None:
                model.hf_quantizer = quantizer

    return wrapper
