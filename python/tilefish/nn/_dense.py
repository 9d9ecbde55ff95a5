"""Recognising the dense modules that Tilefish's stand in for.

Models name the same parts alike but differ in small ways, such as a clamp or an exact GELU. So a
function is recognised by what it computes on a few values, and never by its name.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrize import is_parametrized

from .._gemm import Activation, ClampedSiLU
from .._torch import require

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def is_linear(module: nn.Module) -> bool:
    """Subclasses of Linear may have their own forward, or a parent that reads their weight."""
    return (type(module) is nn.Linear or _is_conv1d(module)) and not _set_by_hook(module)


def _set_by_hook(linear: nn.Module) -> list[str]:
    """The parts that a hook, such as pruning's, sets before each call. They may be stale."""
    return [
        name
        for name in ("weight", "bias")
        if not (
            isinstance(getattr(linear, name), nn.Parameter | None) or is_parametrized(linear, name)
        )
    ]


def _is_conv1d(module: object) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers")


def linear_parts(linear: nn.Module) -> tuple[Tensor, Tensor | None]:
    """The weight [out, in] and bias of a Linear, or of GPT-2's Conv1D, which is transposed."""
    if not (isinstance(linear, nn.Linear) or _is_conv1d(linear)):
        raise TypeError(f"linear is of type {type(linear).__name__}; expected Linear or Conv1D")
    if hooked := _set_by_hook(linear):
        raise TypeError(
            f"linear.{hooked[0]} is not a Parameter; if it is pruned, call "
            "torch.nn.utils.prune.remove first"
        )
    weight = require("linear.weight", linear.weight, Tensor).detach()
    bias = None if linear.bias is None else require("linear.bias", linear.bias, Tensor).detach()
    return weight.T if _is_conv1d(linear) else weight, bias


def frozen_bias(
    bias: Tensor | None, shape: tuple[int, ...], device: torch.device
) -> nn.Parameter | None:
    if bias is None:
        return None
    if require("bias", bias, Tensor).shape != shape:
        raise ValueError(f"bias has shape {list(bias.shape)}; expected {list(shape)}")
    return nn.Parameter(bias.detach().to(device, copy=True), requires_grad=False)


def _probe() -> Tensor:
    return torch.linspace(-6, 6, 64, dtype=torch.float32, device="cpu").sinh()


@contextmanager
def _on_cpu(module: nn.Module) -> Iterator[None]:
    """Sets aside the kernels that transformers takes from the hub, which run only on a GPU."""
    swapped = [x for x in module.modules() if {"forward", "_kernel_repo"} <= vars(x).keys()]
    forwards = [vars(x).pop("forward") for x in swapped]
    try:
        yield
    finally:
        for x, forward in zip(swapped, forwards, strict=True):
            x.forward = forward


def _agree(got: Tensor, want: Tensor) -> bool:
    return got.shape == want.shape and torch.allclose(got, want, rtol=1e-5, atol=1e-5)


def activation_of(module: nn.Module) -> Activation | None:
    """Which of the kernels' activations `module.act_fn` is, if any."""
    function = getattr(module, "act_fn", None)
    if not callable(function) or (isinstance(function, nn.Module) and function.state_dict()):
        return None
    with _on_cpu(module):
        got = function(_probe())
    return next((name for name, f in _ACTIVATIONS.items() if _agree(got, f(_probe()))), None)


def required_activation(name: str, module: nn.Module) -> Activation:
    activation = activation_of(module)
    if activation is None:
        raise NotImplementedError(
            f"{name}.act_fn is {getattr(module, 'act_fn', None)}; expected SiLU or tanh GELU"
        )
    return activation


class StackedForm(NamedTuple):
    """How a dense module holds its experts in `down_proj` and `gate_up_proj`, or with no gate in
    `up_proj`. Biases add `_bias` to those names.

    Attributes:
        transposed: a weight is [experts, inputs, outputs].
        interleaved: the outputs of gate and up alternate. Otherwise gate's come first.
    """

    experts: int
    hidden: int
    inner: int
    activation: Activation
    gated: bool
    transposed: bool
    interleaved: bool

    @property
    def first(self) -> str:
        """The name of the weight that meets the input."""
        return "gate_up_proj" if self.gated else "up_proj"

    @property
    def halves(self) -> tuple[slice, slice]:
        """Gate's and up's outputs, among those of `gate_up_proj`."""
        if self.interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(self.inner), slice(self.inner, None)


def _gate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if isinstance(activation, ClampedSiLU):
        slope, limit, offset = activation
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(slope * gate) * (up.clamp(-limit, limit) + offset)
    if activation == "relu_squared":
        return gate.relu().square() * up
    return _ACTIVATIONS[activation](gate) * up


def _gate_of(experts: nn.Module, gated: bool, interleaved: bool) -> Activation | None:
    gate, up = _probe()[None], _probe().roll(9)[None] if gated else torch.ones(1, device="cpu")
    function, apply_gate = getattr(experts, "act_fn", None), getattr(experts, "_apply_gate", None)
    if gated and apply_gate:
        got = apply_gate(torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1))
    elif callable(function):
        got = function(gate) * up
    else:
        return None
    candidates: list[Activation] = [*_ACTIVATIONS, "relu_squared"]
    if gated and (limit := getattr(experts, "limit", getattr(experts, "swiglu_limit", None))):
        slope = getattr(experts, "alpha", getattr(experts, "swiglu_alpha", 1.0))
        candidates += [ClampedSiLU(float(slope), float(limit), offset) for offset in (0.0, 1.0)]
    return next((x for x in candidates if _agree(got, _gate(x, gate, up))), None)


def stacked_form(experts: nn.Module) -> StackedForm | None:
    """The form of transformers' stacked experts, if `Experts` can compute what they do."""
    shapes = {
        name: x.shape for name, x in require("experts", experts, nn.Module).named_parameters()
    }
    gated = "gate_up_proj" in shapes
    first = "gate_up_proj" if gated else "up_proj"
    weights = shapes.keys() - {f"{first}_bias", "down_proj_bias"}
    if weights != {first, "down_proj"} or any(len(shapes[name]) != 3 for name in weights):
        return None
    # Llama 4's do not say so.
    transposed = getattr(experts, "is_transposed", type(experts).__name__ == "Llama4TextExperts")
    step, interleaved = -1 if transposed else 1, not getattr(experts, "is_concatenated", True)
    count, (hidden, inner) = shapes["down_proj"][0], shapes["down_proj"][1:][::step]
    if shapes[first] != (count, *((1 + gated) * inner, hidden)[::step]):
        return None
    with _on_cpu(experts):
        activation = _gate_of(experts, gated, interleaved)
    if activation is None or getattr(experts, "has_post_expert_norm", False):
        return None
    return StackedForm(count, hidden, inner, activation, gated, transposed, interleaved)


def stacked_activation(experts: nn.Module) -> Activation | None:
    """The activation of the experts that `from_dense` takes; None for any other module.

    They have only gate_up_proj [E, 2 I, H] and down_proj [E, H, I], and a plain gate.
    """
    form = stacked_form(experts)
    if form is None or not form.gated or form.transposed or form.interleaved:
        return None
    has_biases = len(list(experts.parameters())) > 2
    return None if has_biases or form.activation not in _ACTIVATIONS else form.activation
