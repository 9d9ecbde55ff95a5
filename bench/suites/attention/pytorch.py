"""PyTorch's own attention: SDPA on cuDNN and on FlashAttention-2, and compiled flex_attention."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from harness.problem import Call, Peers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .step import BLOCK, Inputs

BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
LAYOUTS = {"": False, "/heads first": True}


def transposed(attend: Callable[..., Tensor], x: Inputs, heads_first: bool = False) -> Call:
    """`attend` takes [batch, heads, seq, dim]: views of the inputs, or copies in that order."""
    sets = [[t.transpose(1, 2) for t in x.batched(i)] for i in range(len(x.sets))]
    if heads_first:
        sets = [[t.contiguous() for t in qkv] for qkv in sets]
    return lambda i: attend(*sets[i]).transpose(1, 2)


def _sdpa(x: Inputs, backend: SDPBackend, heads_first: bool) -> Call:
    s, mask = x.step, x.dense_mask() if x.step.mask else None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=s.causal and not s.mask, enable_gqa=s.heads != s.kv_heads
            )

    return transposed(attend, x, heads_first)


def _flex(x: Inputs) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    kept, length = x.kept, x.step.capacity
    blocks = create_block_mask(
        lambda b, h, q, k: kept[q // BLOCK, k // BLOCK], None, None, length, length, x.device.type
    )
    return transposed(partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks), x)


def sdpa_contenders(
    x: Inputs, backends: Sequence[str] = tuple(BACKENDS), layouts: Sequence[str] = tuple(LAYOUTS)
) -> Peers:
    return {
        name + layout: partial(_sdpa, x, BACKENDS[name], LAYOUTS[layout])
        for name, layout in product(backends, layouts)
    }


def contenders(x: Inputs, both_layouts: bool) -> Peers:
    if not x.step.dense or x.step.fp8:
        return {}
    flex = {"flex_attention": partial(_flex, x)} if x.step.mask == "blocks" else {}
    return {**sdpa_contenders(x, ["cuDNN"], [*LAYOUTS] if both_layouts else [""]), **flex}
