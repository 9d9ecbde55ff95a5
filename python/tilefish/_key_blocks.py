"""The lists of block-sparse attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._torch import require


class KeyBlocks(NamedTuple):
    """For each block of queries, the blocks of keys that it sees. Both are read on the device.

    Batch and query blocks may be 1, and heads may be 1 or kv_heads.

    Attributes:
        indices: int32 [batch, heads, query blocks, most], in any order. One that is out of range
            is skipped, and a repeated one counts once.
        counts: int32 [batch, heads, query blocks], how many of each list's first entries are used.
        block: the queries and the keys in a block, each 64 or 128.
    """

    indices: Tensor
    counts: Tensor
    block: tuple[int, int] = (128, 128)

    @classmethod
    def from_mask(cls, kept: Tensor, block: tuple[int, int] = (128, 128)) -> "KeyBlocks":
        """From bool [batch, heads, query blocks, key blocks], where True keeps a block."""
        if require("kept", kept, Tensor).dtype != torch.bool or kept.ndim != 4:
            raise ValueError(
                f"kept is {kept.dtype} of shape {list(kept.shape)}; expected bool "
                "[batch, heads, query blocks, key blocks]"
            )
        order = kept.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
        return cls(order.int(), kept.sum(-1, dtype=torch.int32), block)


def key_block_fields(key_blocks: KeyBlocks) -> tuple[Tensor, Tensor, int, int]:
    indices, counts, block = require("key_blocks", key_blocks, KeyBlocks)
    if not isinstance(block, tuple | list) or len(block) != 2 or 0 in block:
        raise ValueError(f"key_blocks.block is {block!r}; expected a pair of 64 or 128")
    return indices, counts, block[0], block[1]
