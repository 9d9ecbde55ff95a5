"""Making Tilefish's modules for the places of a model's dense ones."""

import inspect
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from .. import NVFP4, Quantized
from ..nn import BlockSparseLinear, Experts, NVFP4Experts, NVFP4Linear, QuantizedLinear, StackedForm


class DecodingLinear(QuantizedLinear):
    """For a parent that reads its layer's `weight`, which here is a decoded copy."""

    dtype_holder: Tensor

    @property
    def weight(self) -> Tensor:
        return self.matrix.dequantize(self.dtype_holder.dtype)


def is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D)  # a subclass may have its own forward


def weight_shape(linear: Any) -> tuple[int, ...]:
    """[out, in]."""
    return tuple(linear.weight.shape[:: -1 if isinstance(linear, Conv1D) else 1])


def release(module: nn.Module, name: str) -> None:
    """Takes a weight out of the model's state. Its outline stays, for code that initialises it."""
    outline: Any = torch.empty_like(module.get_parameter(name), device="meta")
    outline._is_hf_initialized = True
    delattr(module, name)
    setattr(module, name, outline)


@cache
def _children_read(kind: type) -> frozenset[str]:
    """The paths of the inner modules whose `weight` the methods of a module's class read."""
    found: set[str] = set()
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        code = getattr(inspect.unwrap(method), "__code__", None)
        if code and "weight" in code.co_names and "init" not in name:
            try:
                found.update(re.findall(r"self\.([\w.]+)\.weight\b", inspect.getsource(code)))
            except OSError:  # it was typed at a prompt
                found.update(code.co_names)
    return frozenset(found)


def _is_read(model: nn.Module, name: str) -> bool:
    path = name.split(".")
    owners: list[type] = [type(model.get_submodule(".".join(path[:i]))) for i in range(len(path))]
    return any(".".join(path[i:]) in _children_read(owner) for i, owner in enumerate(owners))


def put_linear(model: nn.Module, name: str, weight: Quantized, precision: Any) -> None:
    dense: Any = model.get_submodule(name)
    layer: QuantizedLinear
    if _is_read(model, name):
        layer = DecodingLinear(weight, dense.bias, precision=precision)
        holder = torch.empty(0, dtype=dense.weight.dtype, device=weight.device)
        layer.register_buffer("dtype_holder", holder, persistent=False)
    else:
        kind = NVFP4Linear if isinstance(weight, NVFP4) else QuantizedLinear
        layer = kind(weight, dense.bias, precision=precision)
    model.set_submodule(name, layer.eval())


def put_block_sparse(model: nn.Module, name: str, state: dict[str, Tensor]) -> None:
    dense: Any = model.get_submodule(name)
    shape, values = weight_shape(dense), state["weight_values"]
    nothing = torch.empty(shape, layout=torch.sparse_coo, device=values.device)
    try:
        block: Any = tuple(values.shape[1:])
        layer = BlockSparseLinear(nothing, block, dense.bias, dtype=dense.weight.dtype)
        layer.load_state_dict(state, strict=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} is not a block-sparse {list(shape)}: {error}") from None
    model.set_submodule(name, layer.eval())


def put_experts(
    model: nn.Module,
    name: str,
    form: StackedForm,
    weights: Mapping[str, Quantized],
    biases: Mapping[str, Tensor],
    precision: Any,
) -> None:
    """Weights go by "gate", "up" and "down", or by "gate_up" for the first two in the dense order.

    Biases that are not given come from the dense module.
    """
    dense, weights, biases = model.get_submodule(name), dict(weights), dict(biases)
    for role in ("gate_up", "up", "down"):
        if (bias := dense._parameters.get(f"{role}_proj_bias")) is not None:
            biases[role] = bias
    if (both := weights.pop("gate_up", None)) is not None:
        weights["gate"], weights["up"] = (both.section(rows) for rows in form.halves)
    if (both_biases := biases.pop("gate_up", None)) is not None:
        biases["gate"], biases["up"] = (both_biases[:, rows].contiguous() for rows in form.halves)
    is_llama4 = type(dense).__name__ == "Llama4TextExperts"
    kind = NVFP4Experts if all(isinstance(x, NVFP4) for x in weights.values()) else Experts
    experts = kind(
        weights.get("gate"), weights["up"], weights["down"], form.activation,
        gate_bias=biases.get("gate"), up_bias=biases.get("up"), down_bias=biases.get("down"),
        weights_first=is_llama4, precision=precision,
    )  # fmt: skip
    model.set_submodule(name, experts.eval())
    if is_llama4:
        from ._llama4 import Llama4RoutedMoe

        model.get_submodule(name.rpartition(".")[0]).__class__ = Llama4RoutedMoe
