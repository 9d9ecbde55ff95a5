"""The parameters into which vLLM's loaders put a dialect's tensors, and their way out again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tilefish import Quantized, dialects
from tilefish.dialects import Dialect

# vLLM renames gpt-oss's tensors and flattens their blocks.
GPT_OSS = replace(
    dialects.COMPRESSED_MXFP4, name=dialects.GPT_OSS.name, parts=("weight", "weight_scale")
)


class Part(NamedTuple):
    """A tensor that is cut with its matrix. An element covers `rows` by `columns` values."""

    name: str
    dtype: torch.dtype
    rows: int
    columns: int | None  # None: the whole row
    transposed: bool = False

    def zeros(self, rows: int, k: int, batch: tuple[int, ...] = ()) -> Tensor:
        shape = rows // self.rows, k // (self.columns or k)
        return torch.zeros(*batch, *shape[:: -1 if self.transposed else 1], dtype=self.dtype)


@dataclass(frozen=True)
class Storage:
    """How one layer is stored.

    Attributes:
        unused: tensors that the checkpoint has and no product needs, such as activations' scales.
    """

    dialect: Dialect
    group_size: int | None = None
    zero_points: bool = False
    unused: tuple[str, ...] = ()

    @property
    def global_scale(self) -> str | None:
        return self.dialect.parts[2] if self.dialect.format == "nvfp4" else None

    @property
    def k_step(self) -> int:
        """A rank's share of K must be a multiple of it."""
        return 32 if self.dialect.format == "mxfp4" else self.group_size or 16

    def parts(self, dtype: torch.dtype) -> list[Part]:
        codes, scales = self.dialect.parts[:2]
        if self.dialect.format != "int4":
            scale_type = self.dialect.types[1][0]
            return [Part(codes, torch.uint8, 1, 2), Part(scales, scale_type, 1, self.k_step)]
        method, size = self.dialect.method, self.group_size
        transposed = method != "compressed-tensors"
        rows, columns = (8, 1) if method == "awq" else (1, 8)
        parts = [
            Part(codes, torch.int32, rows, columns, transposed),
            Part(scales, dtype, 1, size, transposed),
        ]
        if transposed or self.zero_points:  # symmetric GPTQ stores them too
            name = "qzeros" if transposed else "weight_zero_point"
            parts.append(Part(name, torch.int32, 8, size, transposed))
        return parts

    def matrix(
        self, tensors: Mapping[str, Tensor], prefix: str, dtype: torch.dtype, rows: slice
    ) -> Quantized:
        """Some rows of loaded `tensors`, whose global scale must be that of those rows alone."""
        cut = {}
        for part in self.parts(dtype)[: 3 if self.zero_points else 2]:
            own = slice(rows.start // part.rows, rows.stop // part.rows, rows.step)
            x = tensors[part.name]
            cut[prefix + part.name] = x[..., own] if part.transposed else x[..., own, :]
        if self.global_scale:
            cut[prefix + self.global_scale] = tensors[self.global_scale]
        return self.dialect.matrix(cut, prefix)


def taken_tensors(layer: torch.nn.Module, names: list[str], prefix: str = "") -> dict[str, Tensor]:
    """Empties these parameters, which vLLM still asks for their type and device."""
    if hasattr(layer, "tilefish"):
        raise NotImplementedError(
            "Tilefish cannot reload weights into a running engine. Set TILEFISH_VLLM=attention."
        )
    tensors = {}
    for name in names:
        parameter = getattr(layer, prefix + name)
        tensors[name], parameter.data = parameter.data, parameter.data.new_empty(0)
    return tensors
