"""Finding a model's MLPs, and putting 4-bit modules in their place."""

import inspect
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from .._formats import CLASSES, Format
from .._torch import HALF_TYPES, backend_of, choose, require
from ._dense import PROJECTIONS, activation_of, is_linear, linear_parts, stacked_activation
from ._nvfp4 import NVFP4Experts, NVFP4GatedMLP, NVFP4Linear
from ._quantized import Experts, GatedMLP, QuantizedLinear

_MLP_NAMES = ("mlp", "ffn", "feed_forward", "feedforward")


def _replace(model: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, module.train(model.get_submodule(name).training))


def _fused(mlp: nn.Module) -> GatedMLP | None:
    """`mlp` as a gated GEMM, if its three quantised layers are all that it has and does."""
    layers = [getattr(mlp, name, None) for name in PROJECTIONS]
    gate, up, down = layers
    if not (
        isinstance(gate, QuantizedLinear)
        and isinstance(up, QuantizedLinear)
        and isinstance(down, QuantizedLinear)
        and gate._scheme == up._scheme
    ):
        return None
    # A gated GEMM calls none of these, so it would lose their hooks and their own forward.
    hooked = any(x._forward_hooks or x._forward_pre_hooks for x in mlp.modules() if x is not down)
    forwards = {getattr(x.forward, "__func__", None) for x in (gate, up)}
    if hooked or forwards != {QuantizedLinear.forward}:
        return None
    activation = activation_of(mlp)
    others = {name.partition(".")[0] for name, _ in mlp.named_parameters()} - {"down_proj"}
    if activation is None or others or len(inspect.signature(mlp.forward).parameters) != 1:
        return None
    # Small and large rows, since some models clamp.
    wave = torch.arange(gate.in_features, device=gate.packed.device).sin()
    x = torch.stack([wave, 1000 * wave]).bfloat16()[None]
    with torch.no_grad():
        plain = down(mlp.act_fn(gate(x)) * up(x))  # type: ignore[operator]
        try:
            own = mlp(x)
        except Exception:  # however it refuses the trial, it is not the plain formula
            return None
    same = isinstance(own, torch.Tensor) and own.equal(plain)
    kind = NVFP4GatedMLP if all(isinstance(x, NVFP4Linear) for x in layers) else GatedMLP
    return kind(gate, up, down, activation) if same else None


def fuse_mlps(model: nn.Module) -> list[str]:
    """Puts a `GatedMLP` in place of each inner module that computes the same from three
    `QuantizedLinear`, and returns their names."""
    names = []
    for name, module in list(require("model", model, nn.Module).named_modules()):
        if name and (gated := _fused(module)):
            _replace(model, name, gated)
            names.append(name)
    return names


def _is_mlp(name: str, module: nn.Module) -> bool:
    if hasattr(module, "experts"):  # its own linear layers are routers, which must stay exact
        return False
    return (
        name.rpartition(".")[2] in _MLP_NAMES
        or type(module).__name__.lower().endswith(_MLP_NAMES)
        or all(hasattr(module, projection) for projection in PROJECTIONS)
    )


def _is_experts(name: str, module: nn.Module) -> bool:
    return name.endswith(("expert", "experts")) or type(module).__name__.endswith("Experts")


def _dense_owners(name: str, module: nn.Module, skip: Collection[str]) -> Iterator[str]:
    """The modules in an MLP, or among experts, that hold a dense matrix and are no router."""
    if name in skip or hasattr(module, "experts") or name.endswith("router"):
        return
    if any(weight.squeeze().dim() > 1 for weight in module.parameters(recurse=False)):
        yield name
    for child, inner in module.named_children():
        yield from _dense_owners(f"{name}.{child}".lstrip("."), inner, skip)


def _fits(name: str, step: int, *input_sizes: int) -> bool:
    misfits = [size for size in input_sizes if size % step]
    if misfits:
        warnings.warn(
            f"{name} stays dense: it has {misfits[0]} inputs; expected a multiple of {step}",
            stacklevel=3,
        )
    return not misfits


def _check_weight(name: str, weight: torch.Tensor) -> None:
    backend_of(name, weight.device)
    if weight.dtype not in (*HALF_TYPES, torch.float32):
        raise TypeError(f"{name} has type {weight.dtype}; expected float16, bfloat16 or float32")


def _linears(name: str, mlp: nn.Module, skip: Collection[str]) -> list[str]:
    """The model's names for the linear layers of its MLP `name`."""
    children = (child for child, layer in mlp.named_children() if is_linear(layer))
    return [full for child in children if (full := f"{name}.{child}".lstrip(".")) not in skip]


def convert_mlps(
    model: nn.Module, format: Format = "nvfp4", *, skip: Collection[str] = (), **options: Any
) -> list[str]:
    """Quantises the MLPs inside `model`, in place, and returns their names.

    An MLP is a module that has `gate_proj`, `up_proj` and `down_proj`, or whose name or class says
    MLP, FFN or feed-forward. Its linear layers become `QuantizedLinear`, and the whole becomes a
    `GatedMLP` where that computes the same. Stacked experts become `Experts`. For NVFP4 each is the
    subclass of that name. A warning names what stays dense in an MLP or among experts.

    Args:
        skip: names of modules to leave dense, with all that is inside them.
        options: `precision`, and those of `quantize`.
    """
    step, is_nvfp4 = choose("format", format, CLASSES)._K_STEP, format == "nvfp4"
    linear_kind = NVFP4Linear if is_nvfp4 else QuantizedLinear
    experts_kind = NVFP4Experts if is_nvfp4 else Experts
    # Only names are kept, so that each dense weight is freed as soon as it is replaced.
    names = [name for name, _ in require("model", model, nn.Module).named_modules()]
    if isinstance(skip, str):
        raise TypeError(f"skip is {skip!r}; expected a collection of names")
    skip = set(skip)
    if unknown := skip - set(names):
        raise ValueError(f"skip has {min(unknown)!r}; expected names of the model's modules")
    kept = tuple(f"{name}." for name in skip)
    names = [name for name in names if not f"{name}.".startswith(kept)]
    stacked = [name for name in names if name and stacked_activation(model.get_submodule(name))]
    mlps = [name for name in names if _is_mlp(name, model.get_submodule(name))]
    experts = [name for name in names if _is_experts(name, model.get_submodule(name))]

    # A replaced weight is gone, so whatever the quantiser would refuse is found before the first.
    for name in stacked:
        for full, weight in model.get_submodule(name).named_parameters(name):
            _check_weight(full, weight)
    for name in mlps:
        for full in _linears(name, model.get_submodule(name), skip):
            _check_weight(f"{full}.weight", linear_parts(model.get_submodule(full))[0])

    converted, explained = [], set(skip)
    for name in stacked:
        if _fits(name, step, *model.get_parameter(f"{name}.down_proj").shape[1:]):
            made = experts_kind.from_dense(model.get_submodule(name), format, **options)
            _replace(model, name, made)
            converted.append(name)
        else:
            explained.add(name)
    for name in reversed(mlps):  # inner ones first
        mlp = model.get_submodule(name)
        for full in _linears(name, mlp, skip):
            layer = model.get_submodule(full)
            if _fits(full, step, linear_parts(layer)[0].shape[1]):
                _replace(model, full, linear_kind.from_dense(layer, format, **options))
                converted.append(name)
            else:
                explained.add(full)
        if name and (gated := _fused(mlp)):
            _replace(model, name, gated)
    modules = dict(model.named_modules())
    dense = {
        owner: type(model.get_submodule(owner)).__name__
        for name in (*experts, *mlps)
        if name in modules
        for owner in _dense_owners(name, modules[name], explained)
    }
    if dense:
        warnings.warn(
            f"these stay dense, since no {format.upper()} module can stand in for a "
            f"{' or '.join(sorted(set(dense.values())))} of their form: {', '.join(dense)}",
            stacklevel=2,
        )
    if not converted:
        raise ValueError(f"model, a {type(model).__name__}, has no dense MLP to convert")
    return [name for name in names if name in converted]
