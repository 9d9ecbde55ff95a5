"""Loading an NVFP4 checkpoint into a transformers model, one module at a time.

The model is built with its parameters on the meta device, and NVFP4 weights go from the file to
their prepack without being decoded.
"""

import os
import re
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, Conv1D, GenerationConfig
from transformers.utils import logging

from .. import NVFP4, Checkpoint
from ..nn import BlockSparseLinear, NVFP4Experts, NVFP4Linear, fuse_mlps, stacked_activation
from ._attention import NAME

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")
_SPARSE_PARTS = ("weight_row_offsets", "weight_col_indices", "weight_values")


def _skeleton(folder: Path, auto_class: Any, dtype: torch.dtype | None, attention: str) -> Any:
    """The model without weights. Buffers that no checkpoint holds, such as RoPE's, are real."""
    config = AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    if dtype is None:
        dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    if dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"dtype is {dtype}; expected float16 or bfloat16")
    builder = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # The hook is the whole process's, and other threads' modules must keep their weights.
        if parameter.is_meta or threading.get_ident() != builder:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(to_meta):
        try:
            model = auto_class.from_config(config, dtype=dtype, attn_implementation=attention)
        except KeyError as error:
            # A model with attention classes of its own looks ours up among them.
            if error.args != (NAME,):
                raise
            warnings.warn(
                f"{config.model_type} uses its own attention, not Tilefish's", stacklevel=3
            )
            model = auto_class.from_config(config, dtype=dtype, attn_implementation="eager")
    # The tensors that from_pretrained keeps wider, such as a router's bias.
    for pattern, wide in model._get_dtype_plan(dtype).items():
        for name, slot in model.state_dict(keep_vars=True).items():
            if slot.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                slot.data = slot.to(wide)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.eval()


def _expect_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(found) != tuple(expected):
        raise ValueError(f"{name} holds {list(found)} values; the model has {list(expected)}")


class _Loader:
    def __init__(self, checkpoint: Checkpoint, model: Any, device: torch.device) -> None:
        self._checkpoint, self._model, self._device = checkpoint, model, device
        # Tied parameters are stored once, under any of their names.
        self._aliases: dict[Tensor, list[str]] = {}
        self._loaded: dict[Tensor, Tensor] = {}
        self._slots = model.state_dict(keep_vars=True)
        for name, slot in self._slots.items():
            self._aliases.setdefault(slot, []).append(name)

    def _spellings(self, name: str) -> list[str]:
        """The names under which checkpoints store the model's `name`."""
        bare = name.removeprefix(f"{self._model.base_model_prefix}.")
        return [name, bare, name.replace(".mlp.", ".block_sparse_moe.")]

    def _layer(self, *names: str) -> str | None:
        stored = (spelling for name in names for spelling in self._spellings(name))
        return next((name for name in stored if name in self._checkpoint.layers), None)

    def _stored(self, *names: str) -> str | None:
        stored = (spelling for name in names for spelling in self._spellings(name))
        return next((name for name in stored if name in self._checkpoint), None)

    def _matrix(self, shape: Sequence[int], *names: str) -> NVFP4:
        layer = self._layer(*names) or names[0]
        matrix = self._checkpoint.matrix(layer, self._device)
        _expect_shape(layer, matrix.shape, shape)
        return matrix

    def _dense(self, shape: Sequence[int], dtype: torch.dtype, *names: str) -> Tensor:
        stored = self._stored(*names) or names[0]
        tensor = self._checkpoint.dense(stored)
        _expect_shape(stored, tensor.shape, shape)
        return tensor.to(self._device, dtype)

    def _tensor(self, name: str) -> Tensor:
        slot = self._slots[name]
        if slot not in self._loaded or self._stored(name) in self._checkpoint.unread:
            tensor = self._dense(slot.shape, slot.dtype, name, *self._aliases[slot])
            is_parameter = isinstance(slot, nn.Parameter)
            self._loaded[slot] = nn.Parameter(tensor, False) if is_parameter else tensor
        return self._loaded[slot]

    def _linear(self, name: str, linear: Any) -> nn.Module:
        shape = linear.weight.shape[:: -1 if isinstance(linear, Conv1D) else 1]
        bias = None if linear.bias is None else self._tensor(f"{name}.bias")
        if self._layer(name):
            return NVFP4Linear(self._matrix(shape, name), bias)
        names = {part: f"{name}.{part}" for part in _SPARSE_PARTS}
        state = {part: self._checkpoint.dense(self._stored(n) or n) for part, n in names.items()}
        nothing = torch.empty(shape, layout=torch.sparse_coo, device=self._device)
        try:
            block = state["weight_values"].shape[1:]
            layer = BlockSparseLinear(nothing, (*block,), bias, dtype=linear.weight.dtype)
            layer.load_state_dict(state, strict=False)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{name} is not a block-sparse {list(shape)}: {error}") from None
        return layer

    def _experts(self, name: str, module: nn.Module, activation: Any) -> nn.Module:
        """From a layer for each expert, or from layers with the experts in a leading dimension."""
        down_slot = module.get_parameter("down_proj")
        count, hidden, inner = down_slot.shape
        shapes = (inner, hidden), (inner, hidden), (hidden, inner)

        def each(part: int, suffix: str = "") -> list[list[str]]:
            words = _PROJECTIONS[part], _MIXTRAL_PROJECTIONS[part]
            return [[f"{name}.{e}.{word}{suffix}" for word in words] for e in range(count)]

        def projection(part: int) -> NVFP4:
            if self._layer(whole := f"{name}.{_PROJECTIONS[part]}"):
                return self._matrix((count, *shapes[part]), whole)
            return NVFP4.stack(self._matrix(shapes[part], *names) for names in each(part))

        def dense(part: int) -> Tensor:
            names = each(part, ".weight")
            return torch.stack([self._dense(shapes[part], down_slot.dtype, *n) for n in names])

        if self._layer(f"{name}.gate_up_proj"):
            both = self._matrix((count, 2 * inner, hidden), f"{name}.gate_up_proj")
            gate, up = both.section(slice(inner)), both.section(slice(inner, None))
        elif self._layer(f"{name}.gate_proj", *each(0)[0]):
            gate, up = projection(0), projection(1)
        else:
            module.gate_up_proj = nn.Parameter(torch.cat([dense(0), dense(1)], dim=1), False)
            module.down_proj = nn.Parameter(dense(2), False)
            return module
        return NVFP4Experts(gate, up, projection(2), activation)

    def load(self, name: str, parts: list[str]) -> None:
        """Fills in the module `name`, whose own tensors are `parts`."""
        module, prefix = self._model.get_submodule(name), f"{name}." if name else ""
        activation = stacked_activation(module)
        if activation and not self._stored(f"{name}.gate_up_proj"):
            self._model.set_submodule(name, self._experts(name, module, activation).eval())
        elif not (layer := self._layer(name) or self._stored(*(prefix + p for p in _SPARSE_PARTS))):
            for part in parts:
                setattr(module, part, self._tensor(prefix + part))
        elif type(module) in (nn.Linear, Conv1D):  # a subclass may have its own forward
            self._model.set_submodule(name, self._linear(name, module).eval())
        else:
            raise NotImplementedError(
                f"{layer} is NVFP4 or block-sparse, and the model has a {type(module).__name__} "
                "there; expected a Linear"
            )

    def modules(self) -> dict[str, list[str]]:
        owners: dict[str, list[str]] = {}
        for name in self._slots:
            owner, _, part = name.rpartition(".")
            owners.setdefault(owner, []).append(part)
        return owners


def load_model(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    attn_implementation: str = NAME,
    auto_class: Any = AutoModelForCausalLM,
    progress: bool = True,
) -> Any:
    """The transformers model in a ModelOpt or compressed-tensors folder, ready for inference.

    NVFP4 and block-sparse layers become `tilefish.nn` modules, and FP8 layers are decoded to
    `dtype`. Faults in the checkpoint raise as in `load_nvfp4`, and tensors that the model has no
    place for give a warning.

    Args:
        dtype: of activations and of the other weights; fp16 if the checkpoint's is, else bf16.
        auto_class: the transformers class that builds the model from its configuration.
        progress: show a progress bar on stderr.
    """
    with Checkpoint(path) as checkpoint:
        if not (checkpoint.path / "config.json").is_file():
            raise FileNotFoundError(f"{path} has no config.json; expected a model's folder")
        model = _skeleton(checkpoint.path, auto_class, dtype, attn_implementation)
        loader = _Loader(checkpoint, model, torch.device(device))
        modules = loader.modules().items()
        for name, parts in logging.tqdm(modules, desc="Loading NVFP4 model", disable=not progress):
            loader.load(name, parts)
    fuse_mlps(model.to(device))
    if unread := sorted(checkpoint.unread):
        warnings.warn(
            f"the model has no place for {len(unread)} tensors: {', '.join(unread[:5])}",
            stacklevel=2,
        )
    return model
