"""The ways in which checkpoints store 4-bit matrices, as one table.

`dialects_of` says which of them a quantisation config allows, `Dialect.holds` whether a layer's
tensors are in one, and `Dialect.matrix` turns those tensors into a `Quantized`, without rounding.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._formats import INT4, MXFP4, Format
from ._nvfp4 import NVFP4
from ._quantized import Quantized
from ._torch import HALF_TYPES

__all__ = [
    "AWQ",
    "COMPRESSED_INT4",
    "COMPRESSED_MXFP4",
    "COMPRESSED_NVFP4",
    "DIALECTS",
    "GPTQ",
    "GPTQ_V2",
    "GPT_OSS",
    "MODELOPT",
    "MODELOPT_STACKED",
    "Dialect",
    "decode_fp8",
    "dialects_of",
]

GROUP_SIZES = (32, 64, 128)
_E4M3 = torch.float8_e4m3fn
_INDICES = (torch.int32, torch.int64)
_IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of eight columns


class _Part(NamedTuple):
    """A stored tensor, with the name that errors give it."""

    name: str
    x: Tensor

    def typed(self, *types: torch.dtype) -> Tensor:
        if self.x.dtype not in types:
            expected = " or ".join(map(str, types))
            raise ValueError(f"{self.name} has type {self.x.dtype}; expected {expected}")
        return self.x

    def misshapen(self, expected: str) -> ValueError:
        return ValueError(f"{self.name} has shape {list(self.x.shape)}; expected {expected}")

    def refuse(self, what: str, where: Tensor) -> None:
        if where.any():
            raise ValueError(f"{self.name} is {what} at {where.nonzero()[0].tolist()}")

    def transposed(self) -> "_Part":
        if self.x.dim() < 2:
            raise self.misshapen("at least two dimensions")
        return _Part(f"{self.name}, transposed,", self.x.mT)


@dataclass(frozen=True)
class Dialect:
    """One way to store a matrix [..., rows, K], or a stack of them.

    Attributes:
        method: the config's `quant_method`.
        schemes: the values of that method's own key (`quant_algo`, `format`, ...) that mean it.
        parts: how the names of a layer's tensors end; codes come first, then scales.
        types: the types of the codes and of the scales, which tell like-named dialects apart.
        optional: further tensors that a layer may have.
        needed: those of them that the config says every layer has.
        group_sizes: for INT4, those that the config allows, with None for a whole row. Without
            any, groups must divide K evenly.
        symmetric: for GPTQ, the config's promise that every zero point is 8.
    """

    name: str
    format: Format
    method: str
    schemes: tuple[str | None, ...]
    parts: tuple[str, ...]
    types: tuple[tuple[torch.dtype, ...], tuple[torch.dtype, ...]]
    read: Callable[..., Quantized]
    optional: tuple[str, ...] = ()
    needed: tuple[str, ...] = ()
    group_sizes: tuple[int | None, ...] = ()
    symmetric: bool = False

    @property
    def group_size(self) -> int | None:
        """The first that the config names."""
        return next(iter(self.group_sizes), None)

    def names(self, prefix: str = "") -> tuple[str, ...]:
        """The tensors that a layer must have. `prefix` ends with a dot, but for stacked experts."""
        return tuple(prefix + part for part in self.parts)

    def holds(self, types: Mapping[str, torch.dtype], prefix: str = "") -> bool:
        """Whether the tensors of these names and types have a layer in this dialect at `prefix`."""
        found = [types.get(name) for name in self.names(prefix)]
        return None not in found and found[0] in self.types[0] and found[1] in self.types[1]

    def matrix(self, tensors: Mapping[str, Tensor], prefix: str = "") -> Quantized:
        """The layer at `prefix`, in the plain layout and on the device of its tensors.

        A missing, misshapen or NaN tensor raises ValueError, and what Tilefish cannot compute
        NotImplementedError; both name the tensor.
        """
        for name in (prefix + part for part in self.parts + self.needed):
            if name not in tensors:
                raise ValueError(f"{name} is missing")
        names = (prefix + part for part in self.parts + self.optional)
        parts = [_Part(name, tensors[name]) if name in tensors else None for name in names]
        for part, types in zip(parts, self.types, strict=False):
            if part is not None:
                part.typed(*types)
                if part.x.dim() < 2:
                    raise part.misshapen("at least two dimensions")
        return self.read(self, *parts)


def _check_blocks(data: _Part, scales: _Part, block: int) -> None:
    if 2 * data.x.shape[-1] % block:
        raise data.misshapen(f"[..., rows, K/2], with K a multiple of {block}")
    expected = [*data.x.shape[:-1], 2 * data.x.shape[-1] // block]
    if list(scales.x.shape) != expected:
        raise scales.misshapen(
            f"{expected}, one scale for {block} values of {data.name} {list(data.x.shape)}"
        )


def _nvfp4(data: _Part, scales: _Part, stored: _Part, factor: Tensor) -> NVFP4:
    _check_blocks(data, scales, 16)
    scales.refuse("NaN", scales.x.view(torch.uint8) & 0x7F == 0x7F)
    matrices = data.x.shape[:-2].numel()
    if factor.numel() not in (1, matrices):
        raise stored.misshapen("one value" + (f" or {matrices}" if matrices > 1 else ""))
    if not (factor.isfinite() & (factor > 0)).all():
        raise ValueError(f"{stored.name} is {stored.x.tolist()}; expected positive and finite")
    return NVFP4(data.x.contiguous(), scales.x.contiguous(), factor.to(data.x.device))


def _read_modelopt(_: Dialect, data: _Part, scales: _Part, factor: _Part) -> NVFP4:
    return _nvfp4(data, scales, factor, factor.x.float())


def _read_modelopt_stacked(_: Dialect, data: _Part, scales: _Part, factor: _Part) -> NVFP4:
    return _nvfp4(data.transposed(), scales.transposed(), factor, factor.x.float())


def _read_compressed_nvfp4(_: Dialect, data: _Part, scales: _Part, divisor: _Part) -> NVFP4:
    return _nvfp4(data, scales, divisor, divisor.x.float().reciprocal())


def _read_mxfp4(_: Dialect, data: _Part, scales: _Part) -> MXFP4:
    _check_blocks(data, scales, 32)
    scales.refuse("NaN", scales.x == 0xFF)
    return MXFP4(data.x.contiguous(), scales.x.contiguous())


def _read_gpt_oss(dialect: Dialect, blocks: _Part, scales: _Part) -> MXFP4:
    if blocks.x.dim() < 3 or blocks.x.shape[-1] != 16:
        raise blocks.misshapen("[..., rows, K/32, 16]")
    return _read_mxfp4(dialect, _Part(blocks.name, blocks.x.flatten(-2)), scales)


def _word_bytes(words: Tensor) -> Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _nibbles(words: Tensor, order: Sequence[int] = _IN_ORDER) -> Tensor:
    """int32 [..., n] as uint8 [..., 8 n]."""
    pairs = _word_bytes(words)
    nibbles = torch.stack((pairs & 15, pairs >> 4), -1).reshape(*words.shape, 8)
    return nibbles[..., list(order)].flatten(-2)


def _zero_points(stored: _Part, scales: _Part, order: Sequence[int] = _IN_ORDER) -> Tensor:
    """int32 [..., rows/8, groups] as uint8 [..., rows, groups]."""
    *batch, rows, groups = scales.x.shape
    if list(stored.typed(torch.int32).shape) != (expected := [*batch, -(-rows // 8), groups]):
        raise stored.misshapen(str(expected))
    return _nibbles(stored.x.mT, order).mT[..., :rows, :].contiguous()


def _group_size(dialect: Dialect, data: Tensor, scales: _Part) -> int | None:
    k = 2 * data.shape[-1]
    if scales.x.shape[:-1] != data.shape[:-1] or not scales.x.shape[-1]:
        raise scales.misshapen(f"{list(data.shape[:-1])} and then the groups along K = {k}")
    if not k:
        raise scales.misshapen("no groups, since the codes are empty")
    if k % 16:
        raise NotImplementedError(f"{scales.name} is for K = {k}; expected a multiple of 16")
    scales.refuse("not finite", ~scales.x.isfinite())
    groups = scales.x.shape[-1]
    counts = {-(-k // size) if size else 1: size for size in dialect.group_sizes}
    if counts and groups not in counts:
        expected = " or ".join(map(str, counts))
        raise ValueError(
            f"{scales.name} has {groups} groups along K = {k}; expected {expected}, by the "
            "config's group_size"
        )
    if groups == 1:
        return None
    if counts:
        return counts[groups]
    if k / groups not in GROUP_SIZES:
        raise NotImplementedError(
            f"{scales.name} has {groups} groups along K = {k}; expected one, or groups of 32, 64 "
            "or 128"
        )
    return k // groups


def _check_group_index(index: _Part | None, data: Tensor, group_size: int | None) -> None:
    if index is None:
        return
    k = 2 * data.shape[-1]
    if index.x.shape[-1:] != (k,):
        raise index.misshapen(f"K = {k} values, as 4-bit codes give")
    if (
        index.typed(*_INDICES) != torch.arange(k, device=index.x.device) // (group_size or k)
    ).any():
        raise NotImplementedError(
            f"{index.name} reorders the columns (activation order); expected groups in order"
        )


def _check_stated_shape(shape: _Part | None, data: Tensor) -> None:
    if shape is None:
        return
    held = [data.shape[-2], 2 * data.shape[-1]]
    if shape.x.shape[-1:] != (2,) or any(x != held for x in shape.x.reshape(-1, 2).tolist()):
        raise ValueError(f"{shape.name} is {shape.x.tolist()}; expected {held}, of 4-bit codes")


def _read_compressed_int4(
    dialect: Dialect, words: _Part, scales: _Part, shape: _Part | None, zeros: _Part | None,
    index: _Part | None,
) -> INT4:  # fmt: skip
    data = _word_bytes(words.x)
    size = _group_size(dialect, data, scales)
    _check_stated_shape(shape, data)
    _check_group_index(index, data, size)
    points = None if zeros is None else _zero_points(zeros, scales)
    return INT4(data, scales.x.contiguous(), zeros=points, group_size=size)


def _read_gptq(
    dialect: Dialect, words: _Part, scales: _Part, zeros: _Part | None, index: _Part | None
) -> INT4:
    data, scales = _word_bytes(words.transposed().x), scales.transposed()
    size = _group_size(dialect, data, scales)
    _check_group_index(index, data, size)
    points = None
    if zeros is not None:
        points = _zero_points(zeros.transposed(), scales)
        if "gptq_v2" not in dialect.schemes:  # the first version stores one less
            points = (points + 1) & 15
        if dialect.symmetric:
            zeros.transposed().refuse("not the symmetric 8", points != 8)
            points = None
    elif not dialect.symmetric:
        raise ValueError(f"{words.name.removesuffix('qweight')}qzeros is missing")
    return INT4(data, scales.x.contiguous(), zeros=points, group_size=size)


def _read_awq(dialect: Dialect, words: _Part, scales: _Part, zeros: _Part) -> INT4:
    if words.x.shape[-2] % 2:
        raise words.misshapen("[..., K, rows/8], with an even K")
    codes, scales = _nibbles(words.x, _AWQ_ORDER), scales.transposed()
    data = (codes[..., ::2, :] | codes[..., 1::2, :] << 4).mT.contiguous()
    size = _group_size(dialect, data, scales)
    points = _zero_points(zeros.transposed(), scales, _AWQ_ORDER)
    return INT4(data, scales.x.contiguous(), zeros=points, group_size=size)


_NVFP4_TYPES = (torch.uint8,), (_E4M3,)
_MXFP4_TYPES = (torch.uint8,), (torch.uint8,)
_INT4_TYPES = (torch.int32,), tuple(HALF_TYPES)

MODELOPT = Dialect(
    "ModelOpt NVFP4", "nvfp4", "modelopt", ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"),
    ("weight", "weight_scale", "weight_scale_2"), _NVFP4_TYPES, _read_modelopt,
)  # fmt: skip
# Llama 4's and gpt-oss's experts: [experts, K/2, rows], named by the prefix alone.
MODELOPT_STACKED = replace(
    MODELOPT, name="ModelOpt NVFP4, stacked", parts=("", "_weight_scale", "_weight_scale_2"),
    read=_read_modelopt_stacked,
)  # fmt: skip
COMPRESSED_NVFP4 = Dialect(
    "compressed-tensors NVFP4", "nvfp4", "compressed-tensors", ("nvfp4-pack-quantized",),
    ("weight_packed", "weight_scale", "weight_global_scale"), _NVFP4_TYPES, _read_compressed_nvfp4,
)  # fmt: skip
COMPRESSED_MXFP4 = Dialect(
    "compressed-tensors MXFP4", "mxfp4", "compressed-tensors", ("mxfp4-pack-quantized",),
    ("weight_packed", "weight_scale"), _MXFP4_TYPES, _read_mxfp4,
)  # fmt: skip
COMPRESSED_INT4 = Dialect(
    "compressed-tensors INT4", "int4", "compressed-tensors", ("pack-quantized",),
    ("weight_packed", "weight_scale"), _INT4_TYPES, _read_compressed_int4,
    ("weight_shape", "weight_zero_point", "weight_g_idx"),
)  # fmt: skip
GPT_OSS = Dialect(
    "gpt-oss MXFP4", "mxfp4", "mxfp4", (None,), ("_blocks", "_scales"), _MXFP4_TYPES, _read_gpt_oss
)
GPTQ = Dialect(
    "GPTQ", "int4", "gptq", ("gptq",), ("qweight", "scales"), _INT4_TYPES, _read_gptq,
    ("qzeros", "g_idx"),
)  # fmt: skip
GPTQ_V2 = replace(GPTQ, name="GPTQ v2", schemes=("gptq_v2",))
AWQ = Dialect(
    "AWQ", "int4", "awq", ("gemm",), ("qweight", "scales", "qzeros"), _INT4_TYPES, _read_awq
)
DIALECTS = (
    MODELOPT, MODELOPT_STACKED, COMPRESSED_NVFP4, COMPRESSED_MXFP4, COMPRESSED_INT4, GPT_OSS, GPTQ,
    GPTQ_V2, AWQ,
)  # fmt: skip


def _expect(key: str, value: object, choices: Iterable[object]) -> None:
    if value not in (known := list(dict.fromkeys(choices))):
        raise NotImplementedError(f"{key} is {value!r}; expected {' or '.join(map(str, known))}")


def _named(key: str, scheme: object, among: Sequence[Dialect]) -> list[Dialect]:
    _expect(key, scheme, (name for dialect in among for name in dialect.schemes))
    return [dialect for dialect in among if scheme in dialect.schemes]


def _object(key: str, value: object) -> Mapping[str, Any]:
    """A part of the config, which may be absent."""
    if not isinstance(value, Mapping | None):
        raise ValueError(f"{key} is {value!r}; expected a JSON object")
    return value or {}


def _flag(settings: Mapping[str, Any], key: str, default: bool) -> bool:
    value = settings.get(key)
    if value not in (None, False, True):
        raise ValueError(f"{key} is {value!r}; expected true or false")
    return default if value is None else bool(value)


def _checked_group_size(size: Any) -> int | None:
    _expect("group_size", size, (*GROUP_SIZES, -1))
    return int(size) if size > 0 else None


def _compressed_int4(dialect: Dialect, schemes: Sequence[Mapping[str, Any]]) -> Dialect:
    """A layer may be in any of these groups' `weights`, so it needs only what all of them do."""
    sizes = []
    for weights in schemes:
        strategy, size = weights.get("strategy", "group"), weights.get("group_size")
        _expect("strategy", strategy, ("group", "channel"))
        sizes.append(_checked_group_size(-1 if size is None and strategy == "channel" else size))
    needed = {
        "weight_zero_point": not any(_flag(x, "symmetric", True) for x in schemes),
        "weight_g_idx": all(x.get("actorder") in ("group", "dynamic", True) for x in schemes),
    }
    return replace(dialect, group_sizes=tuple(sizes), needed=tuple(filter(needed.get, needed)))


def _compressed_dialects(settings: Mapping[str, Any], among: Sequence[Dialect]) -> list[Dialect]:
    overall = settings.get("format")
    _expect("format", overall, (*(x for d in among for x in d.schemes), "mixed-precision"))
    if settings.get("transform_config"):
        raise NotImplementedError("transform_config is set; expected unrotated weights")
    groups = _object("config_groups", settings.get("config_groups"))
    # A group may be just a preset's name with a list of targets.
    if not groups or any(isinstance(group, list) for group in groups.values()):
        return [d for d in among if overall in (*d.schemes, "mixed-precision")]
    found: dict[Dialect, list[Mapping[str, Any]]] = {}
    for name, group in groups.items():
        weights = _object("weights", _object(f"config_groups[{name!r}]", group).get("weights"))
        if not weights or (weights.get("type"), weights.get("num_bits")) == ("float", 8):
            continue
        _expect("num_bits", weights.get("num_bits", 4), (4,))
        for dialect in _named("format", group.get("format") or overall, among):
            number = "int" if dialect.format == "int4" else "float"
            _expect("type", weights.get("type", number), (number,))
            found.setdefault(dialect, []).append(weights)
    return [_compressed_int4(d, x) if d.format == "int4" else d for d, x in found.items()]


def _gptq_or_awq(method: str, settings: Mapping[str, Any], among: Sequence[Dialect]) -> Dialect:
    _expect("bits", settings.get("bits", settings.get("w_bit")), (4,))
    size = settings.get("group_size", settings.get("q_group_size"))
    sizes: tuple[int | None, ...] = () if size is None else (_checked_group_size(size),)
    keys = ("checkpoint_format", "format") if method == "gptq" else ("version", "format")
    stated = ((key, settings[key]) for key in keys if settings.get(key) is not None)
    key, scheme = next(stated, (keys[0], "gptq" if method == "gptq" else "gemm"))
    # transformers holds an enumeration here.
    dialect = _named(key, str(getattr(scheme, "value", scheme)).lower(), among)[0]
    if method == "awq":
        return replace(dialect, group_sizes=sizes)
    in_order = size == -1 or _flag(settings, "static_groups", False)
    needed = ("g_idx",) if _flag(settings, "desc_act", False) and not in_order else ()
    if sizes and settings.get("dynamic"):  # which gives some layers settings of their own
        sizes += (*GROUP_SIZES, None)
    return replace(
        dialect, group_sizes=sizes, needed=needed, symmetric=_flag(settings, "sym", True)
    )


def dialects_of(
    settings: Mapping[str, Any], among: Sequence[Dialect] = DIALECTS
) -> tuple[Dialect, ...]:
    """The dialects in which a checkpoint's 4-bit layers may be. Others may be 16-bit or FP8.

    `settings` is config.json's `quantization_config`, or hf_quant_config.json's `quantization`.
    A scheme that is not `among` the dialects raises NotImplementedError, and a malformed setting
    ValueError; both name the key.
    """
    settings = _object("the quantisation config", settings)
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    if method in ("modelopt_fp4", "modelopt_mixed"):  # vLLM's names, which some exports hold
        method = "modelopt"
    _expect("quant_method", method, (dialect.method for dialect in among))
    found = [dialect for dialect in among if dialect.method == method]
    if method == "modelopt":
        found = _named("quant_algo", settings.get("quant_algo", "NVFP4"), found)
    elif method == "compressed-tensors":
        found = _compressed_dialects(settings, found)
    elif method in ("gptq", "awq"):
        found = [_gptq_or_awq(method, settings, found)]
    return tuple(found)


def _block_size(size: int, count: int) -> int | None:
    """Of `count` blocks along `size`. Only the usual sizes may leave a short last one."""
    usual = (block for block in (128, 64, 32) if -(-size // block) == count)
    return next(usual, size // count if count and size % count == 0 else None)


def decode_fp8(weight: Tensor, scale: Tensor, name: str = "scale") -> Tensor:
    """An FP8 layer [..., rows, K] among 4-bit ones, in fp32. An error calls the scale `name`.

    There is a scale for the tensor, for each matrix, for each row, or for each block. Scales in
    uint8 are powers of two, as in MXFP8.
    """
    if weight.dim() < 2:
        raise ValueError(f"{name} is for a shape {list(weight.shape)}; expected [..., rows, K]")
    stored, (*batch, rows, k) = _Part(name, scale), weight.shape
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    stored.refuse("not finite", ~scale.isfinite())
    if scale.numel() == 1:
        return weight.float() * scale.reshape(())
    if scale.dim() == weight.dim() + 2:  # ModelOpt's blocks are [down, 1, across, 1]
        scale = scale.squeeze(-1).squeeze(-2)
    if list(scale.shape) in (batch, [*batch, rows]):
        scale = scale.reshape(*batch, -1, 1)
    if scale.dim() == weight.dim() and list(scale.shape[:-2]) == batch:
        down, across = _block_size(rows, scale.shape[-2]), _block_size(k, scale.shape[-1])
        if down and across:
            scale = scale.repeat_interleave(down, -2).repeat_interleave(across, -1)
            return weight.float() * scale[..., :rows, :k]
    raise NotImplementedError(
        f"{name} has shape {list(stored.x.shape)}; expected 1 value, or 1 for each row or block "
        f"of {list(weight.shape)}"
    )
