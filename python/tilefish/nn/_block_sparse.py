"""A linear layer with a block-sparse weight."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._block_sparse import BlockSparse, with_room
from .._blocks import Blocks, Pair, block_pair, prune_blocks, to_blocks, value_type
from .._ops import tracing
from .._torch import HALF_TYPES, autocast_input, require
from ._dense import frozen_bias, linear_parts
from ._state import Stored


class BlockSparseLinear(Stored):
    """x @ weight.T + bias, for x [..., in_features] of the weight's type.

    The device holds only the plan. A plan cannot be read back, so the blocks also stay in host
    memory, for `state_dict` and for planning again after `.to()`.

    Args:
        weight, block, dtype: as `BlockSparse` takes them; the weight is [out, in].
        typical_n: the tokens in a usual call, as `BlockSparse` takes it.
    """

    bias: nn.Parameter | None
    _typical_n = 0  # for a pickle that has none

    @with_room
    def __init__(
        self,
        weight: object,
        block: int | Pair | None = None,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
        typical_n: int = 0,
    ) -> None:
        super().__init__()
        self._typical_n = typical_n
        dtype = value_type(dtype, weight)
        blocks = to_blocks(weight, None if block is None else block_pair(block), dtype)
        self.out_features, self.in_features = blocks.shape
        self._plan(blocks, dtype, weight.device if isinstance(weight, Tensor) else "cpu")
        self.register_parameter("bias", frozen_bias(bias, blocks.shape[:1], self.matrix.device))

    @classmethod
    @with_room
    def from_dense(
        cls, linear: nn.Module, block: int | Pair, sparsity: float = 0.0, *, typical_n: int = 0
    ) -> "BlockSparseLinear":
        """Drops a Linear's or Conv1D's zero blocks, after clearing the weakest `sparsity` share."""
        weight, bias = linear_parts(linear)
        return cls(prune_blocks(weight, block, sparsity), block, bias, typical_n=typical_n)

    def _plan(self, blocks: Blocks, dtype: torch.dtype, device: torch.device | str) -> None:
        self.matrix = BlockSparse(blocks, dtype=dtype, device=device, typical_n=self._typical_n)
        values = blocks.values.to("cpu", dtype, copy=True).contiguous()
        self._blocks = Blocks(
            blocks.shape, self.matrix.row_offsets, self.matrix.col_indices, values
        )

    def forward(self, x: Tensor) -> Tensor:
        if require("x", x, Tensor).shape[-1:] != (self.in_features,):
            raise ValueError(f"x has shape {list(x.shape)}; expected [..., {self.in_features}]")
        rows = autocast_input(x).reshape(math.prod(x.shape[:-1]), self.in_features)
        out = rows.new_empty(rows.shape[0], self.out_features)
        # When compiled, bsr_matmul would write a copy of its `out`.
        self.matrix._multiply(rows.T, out.T, None, tracing())
        if self.bias is not None:
            out += self.bias
        return out.view(*x.shape[:-1], self.out_features)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        now = self.matrix
        target = fn(torch.empty(0, dtype=now.dtype, device=now.device))
        dtype = target.dtype if target.dtype in HALF_TYPES else now.dtype
        if (dtype, target.device) != (now.dtype, now.device):
            self._plan(self._blocks, dtype, target.device)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _stored_names(self, prefix: str) -> tuple[str, ...]:
        return tuple(f"{prefix}weight_{part}" for part in Blocks._fields[1:])

    def _export(self) -> tuple[Tensor, ...]:
        # Copies, since the plan would not follow a change to them.
        return tuple(x.clone(memory_format=torch.contiguous_format) for x in self._blocks[1:])

    def _import(self, prefix: str, tensors: list[Tensor], assign: bool) -> None:
        offsets, columns, values = (x.cpu() for x in tensors)
        if values.shape[1:] != self.matrix.block:
            raise ValueError(
                f"{prefix}weight_values has shape {list(values.shape)}; expected blocks of "
                f"{self.matrix.block}"
            )
        blocks, old = Blocks(self._blocks.shape, offsets, columns, values), self._blocks
        try:
            if offsets.equal(old.row_offsets) and columns.equal(old.col_indices):
                self.matrix.update(values.to(self.matrix.device))  # a captured graph stays valid
                self._blocks = old._replace(values=values.to(self.matrix.dtype, copy=True))
            else:
                self._plan(blocks, self.matrix.dtype, self.matrix.device)
        except ValueError as error:
            raise ValueError(f"{prefix}weight: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        # A tensor stands for the plan's device, so that torch.load's map_location applies to it.
        return {**state, "matrix": torch.zeros(1, device=self.matrix.device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        blocks = Blocks(self._blocks.shape, *(x.cpu() for x in self._blocks[1:]))
        self._plan(blocks, blocks.values.dtype, state["matrix"].device)

    def extra_repr(self) -> str:
        return f"{self.matrix}, bias={self.bias is not None}"
