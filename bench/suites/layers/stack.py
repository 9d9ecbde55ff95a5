"""A stack of Llama layers, with the linear layers, attention and steps between them left open."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

EPSILON = 1e-5
ROPE_BASE = 500000.0

Step: TypeAlias = Callable[[Tensor], Tensor]
Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]
Cache: TypeAlias = tuple[Tensor, Tensor]  # each [batch, keys, kv_heads, dim], with equal strides


@dataclass(frozen=True)
class Sizes:
    """Llama-3-8B's by default. Four layers of NVFP4 weights are ten times an H100's L2 cache."""

    layers: int = 4
    hidden: int = 4096
    inner: int = 14336
    heads: int = 32
    kv_heads: int = 8

    @property
    def dim(self) -> int:
        return self.hidden // self.heads

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The shapes of one layer's qkv, output, gate, up and down weights."""
        hidden, inner = self.hidden, self.inner
        qkv = hidden + 2 * self.kv_heads * self.dim
        return [(qkv, hidden), (hidden, hidden), (inner, hidden), (inner, hidden), (hidden, inner)]


class Layer(NamedTuple):
    qkv: Step
    output: Step
    mlp: Step


class Inputs(NamedTuple):
    residual: Tensor  # [batch * queries, hidden]
    update: Tensor  # the last MLP's output, which the first norm adds, as every later one does
    gains: Sequence[Tensor]  # two for each layer and one for the end
    cos: Tensor  # fp32 [keys, dim / 2]
    sin: Tensor
    positions: Tensor  # [batch * queries]: the last of each sequence
    slots: Tensor  # the same tokens' places in a cache


class Glue(NamedTuple):
    add_norm: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    rotate: Callable[[Tensor, Inputs, Tensor, Tensor], Tensor]
    gate: Step


def _add_norm(residual: Tensor, update: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    total = residual.double() + update
    normed = total * (total.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * gain
    return total.to(residual.dtype), normed.to(residual.dtype)


def _rotate(qkv: Tensor, inputs: Inputs, k: Tensor, v: Tensor) -> Tensor:
    batch, _, kv_heads, dim = k.shape
    heads = qkv.view(batch, len(qkv) // batch, -1, dim)
    new = slice(-heads.shape[1], None)
    low, high = heads[:, :, :-kv_heads].double().chunk(2, dim=-1)
    cos, sin = inputs.cos[new, None], inputs.sin[new, None]
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)
    k[:, new], v[:, new] = turned[:, :, -kv_heads:], heads[:, :, -kv_heads:]
    return turned[:, :, :-kv_heads]


def _gate(products: Tensor) -> Tensor:
    gate, up = products.double().chunk(2, dim=-1)
    return (gate * gate.sigmoid() * up).to(products.dtype)


# For the fp64 reference.
PLAIN = Glue(_add_norm, _rotate, _gate)


def rope_tables(keys: int, dim: int, device: torch.device) -> tuple[Tensor, Tensor]:
    rates = ROPE_BASE ** (-torch.arange(0, dim, 2, device=device) / dim)
    angles = torch.arange(keys, device=device)[:, None] * rates
    return angles.cos(), angles.sin()


def forward(
    layers: Sequence[Layer], attend: Attend, glue: Glue, inputs: Inputs, caches: Sequence[Cache]
) -> Tensor:
    """The normed output for the last tokens of the caches, which it writes there."""
    residual, update, gains = inputs.residual, inputs.update, iter(inputs.gains)
    for layer, (k, v) in zip(layers, caches, strict=True):
        residual, x = glue.add_norm(residual, update, next(gains))
        q = glue.rotate(layer.qkv(x), inputs, k, v)
        update = layer.output(attend(q, k, v).reshape(x.shape))
        residual, x = glue.add_norm(residual, update, next(gains))
        update = layer.mlp(x)
    return glue.add_norm(residual, update, next(gains))[1]
