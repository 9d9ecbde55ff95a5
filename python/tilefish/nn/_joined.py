"""Linear layers that take the same input, as one product whose state stays that of the layers."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from .._gemm import gemm
from .._quantized import Quantized, global_scales
from .._torch import autocast_input
from ._dense import is_linear
from ._quantized import QuantizedLinear
from ._weight import QuantizedWeight


class _Stateless(nn.Module):
    """The parts store and load all that it holds."""

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(self, *arguments: Any) -> None:
        state, prefix, *_, unexpected_keys, _ = arguments
        unexpected_keys += [name for name in state if name.startswith(prefix)]


def _bias(layers: Sequence[Any]) -> Tensor | None:
    return None if layers[0].bias is None else torch.cat([x.bias.detach() for x in layers])


class _JoinedDense(_Stateless):
    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        learns, bias = layers[0].weight.requires_grad, _bias(layers)
        self.weight = nn.Parameter(torch.cat([x.weight.detach() for x in layers]), learns)
        self.bias = None if bias is None else nn.Parameter(bias, learns)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)

    def layer(self, rows: slice) -> nn.Module:
        """It shares this module's memory."""
        count = rows.stop - rows.start
        layer = nn.Linear(self.weight.shape[1], count, self.bias is not None, device="meta")
        for name, whole in self.named_parameters():
            setattr(layer, name, nn.Parameter(whole.detach()[rows], whole.requires_grad))
        return layer


class _JoinedQuantized(_Stateless, QuantizedWeight):
    """One matrix, or where the layers' global scales differ, a stack of their pieces."""

    def __init__(self, layers: Sequence[QuantizedLinear]) -> None:
        plain, bias = [layer.matrix.unpack() for layer in layers], _bias(layers)
        parts = {name: torch.cat([x._parts()[name] for x in plain]) for name in plain[0]._parts()}
        scales, sizes = [global_scales(x) for x in plain], [x.shape[0] for x in plain]
        if all(scale.equal(scales[0]) for scale in scales):
            weight = plain[0]._like(parts, scales[0])
        else:
            rows = math.gcd(*sizes)
            each = torch.cat([x.expand(n // rows) for x, n in zip(scales, sizes, strict=True)])
            parts = {name: x.unflatten(0, (-1, rows)) for name, x in parts.items()}
            weight, bias = (
                plain[0]._like(parts, each),
                None if bias is None else bias.view(-1, rows),
            )
        QuantizedWeight.__init__(self, weight, bias)
        self.precision, self._linear = layers[0].precision, type(layers[0])

    def forward(self, x: Tensor) -> Tensor:
        x = autocast_input(x)
        if len(self.weight_shape) == 2:
            return gemm(x, self.matrix, bias=self.bias, precision=self.precision)
        rows = x.reshape(-1, x.shape[-1])
        pieces = gemm(rows, self.matrix, bias=self.bias, precision=self.precision)
        return pieces.transpose(0, 1).reshape(*x.shape[:-1], math.prod(self.weight_shape[:2]))

    def layer(self, rows: slice) -> nn.Module:
        whole: Quantized = self.matrix.unpack()
        parts = {name: x.flatten(0, -2)[rows] for name, x in whole._parts().items()}
        scale = global_scales(whole)[rows.start // self.weight_shape[-2]]
        bias = None if self.bias is None else self.bias.flatten()[rows]
        return self._linear(whole._like(parts, scale), bias, precision=self.precision)


class LinearPart(nn.Module):
    """Stands where a joined layer stood. It computes, stores and loads as that layer did."""

    def __init__(self, joined: nn.Module, sections: Sequence[slice], index: int) -> None:
        super().__init__()
        self._joined: tuple[Any] = (joined,)  # in a tuple, since it is another module's child
        self._sections, self._index = sections, index

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self._joined[0](x)[..., self._sections[self._index]]
        return out

    def layer(self) -> nn.Module:
        """The layer on its own."""
        layer: nn.Module = self._joined[0].layer(self._sections[self._index])
        return layer

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.layer()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        joined = self._joined[0]
        layers = [joined.layer(rows) for rows in self._sections]
        layers[self._index]._load_from_state_dict(*arguments)
        new = type(joined)(layers)
        old = dict((*joined.named_parameters(), *joined.named_buffers()))
        fresh = dict((*new.named_parameters(), *new.named_buffers()))
        if all((x.shape, x.dtype) == (old[n].shape, old[n].dtype) for n, x in fresh.items()):
            for name, x in fresh.items():  # in place, so that a captured graph sees the new values
                old[name].detach().copy_(x.detach())
        else:
            vars(joined).update(vars(new), training=joined.training)


def _traits(layer: Any) -> tuple[Any, ...] | None:
    """What layers must share to be joined; None for one that cannot be."""
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return None
    own: tuple[Any, ...]
    if type(layer) is nn.Linear and is_linear(layer):
        own = layer.weight.dtype, layer.weight.device
    elif isinstance(layer, QuantizedLinear) and type(layer).__module__.startswith(__package__):
        own = (layer._scheme, layer.precision), layer.packed.device
    else:
        return None
    return type(layer), layer.in_features, getattr(layer.bias, "dtype", None), *own


def join_linears(module: nn.Module, names: Sequence[str], joined_name: str) -> bool:
    """Gives `module` a child `joined_name` that returns the named layers' outputs side by side.

    It holds their weights, with the same values, and a `LinearPart` takes each one's place. Returns
    False, and changes nothing, unless all are plain Linear or all QuantizedLinear of one format.
    """
    if hasattr(module, joined_name):
        raise ValueError(f"joined_name is {joined_name!r}; expected a name that module lacks")
    if strangers := [name for name in names if name not in module._modules]:
        raise ValueError(f"names has {strangers[0]!r}; expected children of module")
    layers: list[Any] = [module.get_submodule(name) for name in names]
    if len(traits := {_traits(layer) for layer in layers}) != 1 or None in traits:
        return False
    joined = (_JoinedDense if type(layers[0]) is nn.Linear else _JoinedQuantized)(layers)
    ends = list(accumulate(layer.out_features for layer in layers))
    sections = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    module.add_module(joined_name, joined.train(module.training))
    for index, name in enumerate(names):
        module.add_module(name, LinearPart(joined, sections, index).train(module.training))
    return True
