"""Finding the quantised layers of a checkpoint, from its tensors' names and types alone."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from .. import Checkpoint, Quantized, dialects
from ..dialects import Dialect

# Their names and types say all that there is to know, so they need no config.
_SELF_DESCRIBING = (
    dialects.MODELOPT, dialects.MODELOPT_STACKED, dialects.COMPRESSED_NVFP4,
    dialects.COMPRESSED_MXFP4, dialects.GPT_OSS,
)  # fmt: skip
FOUR_BITS = frozenset(dialect.format for dialect in dialects.DIALECTS)
SPARSE_PARTS = ("weight_row_offsets", "weight_col_indices", "weight_values")
_FP8_SCALES = ("_scale", "_scale_inv", "_weight_scale")
# Activations and the KV cache stay in 16 bits, and have no use for their scales.
UNNEEDED = re.compile(r"[._](input_(global_)?(scale|zero_point)|[kvq]_(scale|zero_point))$")
# Each changes what a layer computes, so it must belong to a layer that we understand.
_TELLING = re.compile(
    r"(_packed|_blocks|[._]scales|_global_scale|_scale_2|weight_scale|_scale_inv|pre_quant_scale"
    r"|zero_point|g_idx|qweight|qzeros|comfy_quant)$"
)


class Layer(NamedTuple):
    """Stored tensors that make one weight, or a stack of them.

    Attributes:
        dense_name: what a 16-bit checkpoint would call the weight.
        read: gives it as [..., rows, K], if it is 4-bit; as it is stored, if it is FP8; and as its
            parts, if it is block-sparse.
    """

    dense_name: str
    names: tuple[str, ...]
    read: Callable[[Mapping[str, Tensor]], Quantized | Tensor | dict[str, Tensor]]
    format: str


def read_headers(files: Sequence[str]) -> dict[str, dict[str, Tensor]]:
    """Each file's tensors, on the meta device."""
    for file in files:
        if file.endswith(".safetensors"):
            try:
                with safe_open(file, "pt") as shard:
                    metadata = shard.metadata() or {}
            except SafetensorError as error:
                raise ValueError(f"{file} is not a whole safetensors file: {error}") from None
            if "_quantization_metadata" in metadata:
                raise NotImplementedError(
                    f"{file} has ComfyUI's _quantization_metadata; expected plain NVFP4"
                )
    return {file: load_state_dict(file, map_location="meta") for file in files}


def shadowed(headers: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors that the index means, where a later shard holds another copy of them."""
    last = {name: file for file, tensors in headers.items() for name in tensors}
    if len(last) == sum(map(len, headers.values())):
        return {}
    index = Checkpoint.read_index(Path(next(iter(headers))).parent)
    meant = {}
    for file, tensors in headers.items():
        for name in (name for name in tensors if last[name] != file):
            if name not in index:
                raise ValueError(f"{name} is in {file} and {last[name]}")
            if index[name] == Path(file).name:
                with safe_open(file, "pt") as shard:
                    meant[name] = shard.get_tensor(name).clone()
    return meant


def is_ours(folder: Path) -> bool:
    """Whether a folder whose config names no quantisation holds NVFP4 or block-sparse layers."""
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as shard:
            names = shard.keys()
        if any(name.endswith(("weight_scale_2", SPARSE_PARTS[0])) for name in names):
            return True
    return False


def _four_bit_layer(name: str, tensors: Mapping[str, Tensor], among: list[Dialect]) -> Layer | None:
    """The layer whose codes are `name`."""
    named = []
    for dialect in among:
        codes = dialect.parts[0]
        # A stack's names end with its weight's, and a layer's are its module's children.
        if name.endswith(codes if codes[:1] in ("", "_") else f".{codes}"):
            named.append((dialect, name.removesuffix(codes)))
    named = [(d, prefix) for d, prefix in named if tensors[name].dtype in d.types[0]]
    for dialect, prefix in named:
        names = [prefix + x for x in dialect.parts + dialect.optional if prefix + x in tensors]
        if dialect.holds({x: tensors[x].dtype for x in names}, prefix):
            dense_name = f"{prefix}weight" if prefix.endswith(".") else prefix
            read = partial(dialect.matrix, prefix=prefix)
            return Layer(dense_name, tuple(names), read, dialect.format)
    for dialect, prefix in named:
        if any(x in tensors for x in dialect.names(prefix)[1:]):
            dialect.matrix(tensors, prefix)  # which says what is missing or of the wrong type
    return None


def _fp8_layer(name: str, tensors: Mapping[str, Tensor]) -> Layer:
    scale = next((name + ending for ending in _FP8_SCALES if name + ending in tensors), None)
    if scale is None:
        raise ValueError(f"{name}_scale is missing, and {name} is FP8")
    return Layer(
        name, (name, scale), lambda x: dialects.decode_fp8(x[name], x[scale], scale), "fp8"
    )


def _sparse_layer(prefix: str, tensors: Mapping[str, Tensor]) -> Layer:
    names = tuple(prefix + part for part in SPARSE_PARTS)
    if missing := [name for name in names if name not in tensors]:
        raise ValueError(f"{missing[0]} is missing")
    return Layer(
        f"{prefix}weight", names, lambda x: {p: x[prefix + p] for p in SPARSE_PARTS}, "block-sparse"
    )


def quantised_layers(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any] | None
) -> Iterator[Layer]:
    among = [*(dialects.dialects_of(settings) if settings else ()), *_SELF_DESCRIBING]
    sparse = set()
    for name, x in tensors.items():
        if name.endswith(SPARSE_PARTS):
            sparse.add(name[: name.rindex("weight_")])
        elif x.dim() < 2 or "scale" in name.rpartition(".")[2]:
            continue
        elif x.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            yield _fp8_layer(name, tensors)
        elif layer := _four_bit_layer(name, tensors, among):
            yield layer
    yield from (_sparse_layer(prefix, tensors) for prefix in sorted(sparse))


def refuse_codes(tensors: Mapping[str, Tensor]) -> None:
    """For a checkpoint that is taken for 16-bit. Its 4-bit layers would be left at random."""
    for name, x in tensors.items():
        if _TELLING.search(name) and x.dim() > 1 and not x.is_floating_point():
            raise ValueError(
                f"{name} belongs to a quantised layer that the config does not describe; expected "
                "the checkpoint's own quantization_config"
            )


def refuse_strays(names: Collection[str], tensors: Mapping[str, Tensor]) -> None:
    """`names` have no place in a layer or in the model. Leaving one out could change a result."""
    for name in sorted(names):
        if not _TELLING.search(name):
            continue
        prefix, found, _ = name.rpartition(".weight_")
        codes = [x for x in (f"{prefix}.weight", f"{prefix}.weight_packed") if x in tensors]
        if found and not codes:
            raise ValueError(f"{prefix}.weight is missing, or {prefix}.weight_packed")
        held = f", with {codes[0]} as {tensors[codes[0]].dtype}" if codes else ""
        raise NotImplementedError(f"{name} belongs to a scheme that Tilefish does not read{held}")
