"""Reading NVFP4 checkpoints in safetensors files, as ModelOpt and compressed-tensors write them.

The names of a layer's tensors tell its dialect. Configuration files only serve to refuse a scheme
early. Tensors are read one at a time, and their scales are never recomputed.
"""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from ._nvfp4 import NVFP4
from .dialects import COMPRESSED_NVFP4, MODELOPT, Dialect, decode_fp8, dialects_of

# Each changes what a layer computes, so ignoring one would give wrong results.
# ComfyUI's layers have ModelOpt's names, but blocked scales and swapped nibbles.
FOREIGN_PARTS = ("pre_quant_scale", "weight_zero_point", "weight_g_idx", "qweight", "comfy_quant")
_COMFY_METADATA = "_quantization_metadata"  # its other way to mark them
# How other schemes, and stacked experts, end the names of their codes and global scales.
_PACKED_ENDINGS = ("_packed", "_blocks", "_global_scale", "_scale_2")
_INTEGER_CODES = ("U8", "I8", "U16", "I16", "U32", "I32")
# Activations and the KV cache stay in 16 bits, and have no use for their scales.
_UNNEEDED_PARTS = ("input_scale", "input_global_scale", "k_scale", "v_scale")
_MODELOPT_FILE = "hf_quant_config.json"
_SPARSE_PART = ".weight_row_offsets"  # of a BlockSparseLinear


def _is_scale(name: str) -> bool:
    return "scale" in name.rpartition(".")[2]


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None


def _section(path: Path, settings: dict[str, Any], key: str) -> dict[str, Any]:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{path}: {key} is {section!r}; expected a JSON object")
    return section


def _check_settings(path: Path, settings: dict[str, Any]) -> None:
    try:
        dialects_of(settings, among=(MODELOPT, COMPRESSED_NVFP4))
    except (NotImplementedError, ValueError) as error:
        raise type(error)(f"{path}: {error}") from None


def _check_scheme(folder: Path) -> None:
    if settings := Checkpoint.modelopt_settings(folder):
        _check_settings(folder / _MODELOPT_FILE, {"quant_algo": settings.get("quant_algo")})
    path = folder / "config.json"
    if settings := _section(path, _read_json(path), "quantization_config"):
        _check_settings(path, settings)


def _shards(path: Path) -> tuple[list[Path], dict[str, str]]:
    """The files of a checkpoint, and the file in which its index puts each tensor."""
    if path.is_file():
        return [path], {}
    if not path.is_dir():
        raise FileNotFoundError(f"{path} does not exist; expected a safetensors file or a folder")
    index = Checkpoint.read_index(path)
    files = sorted({path / name for name in index.values()} or path.glob("*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{path} holds no .safetensors file")
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, and the index lists it")
    return files, index


class Checkpoint:
    """The tensors of a safetensors file or sharded folder. Use it in a `with`, which closes them.

    Attributes:
        layers: the names of the NVFP4 layers, in order.
        unread: the names of the tensors that a model needs and that have not been read.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        files, index = _shards(self.path)
        if self.path.is_dir():
            _check_scheme(self.path)
        self._files: dict[str, Path] = {}
        # Opening a file parses its whole header, so each stays open.
        self._shards: dict[Path, Any] = {}
        with ExitStack() as opened:
            for file in files:
                self._add(file, index, opened)
            if absent := index.keys() - self._files.keys():
                raise ValueError(f"{min(absent)} is missing from {self.path / index[min(absent)]}")
            self.unread = {name for name in self._files if not name.endswith(_UNNEEDED_PARTS)}
            self._dialects = self._find_layers()
            self._refuse_other_codes()
            is_sparse = any(name.endswith(_SPARSE_PART) for name in self._files)
            if not (self._dialects or is_sparse):
                raise ValueError(f"{self.path} holds no NVFP4 layer")
            self._opened = opened.pop_all()
        self.layers = self._dialects.keys()

    @staticmethod
    def modelopt_settings(folder: str | os.PathLike[str]) -> dict[str, Any] | None:
        """Older ModelOpt exports describe themselves only in a file of their own."""
        path = Path(folder, _MODELOPT_FILE)
        if not (settings := _read_json(path)):
            return None
        return {
            "quant_method": "modelopt",
            **(_section(path, settings, "quantization") or settings),
        }

    @staticmethod
    def read_index(folder: str | os.PathLike[str]) -> dict[str, str]:
        """The file that holds each tensor, if the folder has an index."""
        path = Path(folder, "model.safetensors.index.json")
        index = _section(path, _read_json(path), "weight_map")
        for name, file in index.items():
            if not isinstance(file, str):
                raise ValueError(f"{path}: {name} is in {file!r}; expected a file's name")
        return index

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def _add(self, file: Path, index: dict[str, str], opened: ExitStack) -> None:
        from safetensors import SafetensorError, safe_open

        try:
            shard = self._shards[file] = opened.enter_context(safe_open(file, "pt"))
        except SafetensorError as error:
            raise ValueError(f"{file} is not a whole safetensors file: {error}") from None
        if _COMFY_METADATA in (shard.metadata() or {}):
            raise NotImplementedError(
                f"{file} has ComfyUI's {_COMFY_METADATA}; expected plain NVFP4"
            )
        held = shard.keys()
        # A copy in another shard than the index names is an old one.
        names = [name for name in held if name not in index or self.path / index[name] == file]
        if repeated := self._files.keys() & names:
            raise ValueError(f"{min(repeated)} is in {file} and {self._files[min(repeated)]}")
        self._files |= dict.fromkeys(names, file)

    def _header(self, name: str) -> Any:
        return self._shards[self._files[name]].get_slice(name)

    def _find_layers(self) -> dict[str, Dialect]:
        layers = {}
        for name in sorted(self._files):
            layer, _, part = name.rpartition(".")
            stored = self._header(name).get_dtype()
            if part == "weight_packed" and stored != "U8":
                raise NotImplementedError(f"{name} has type {stored}; expected NVFP4's U8")
            if part in ("weight_packed", "weight_global_scale"):
                layers[layer] = COMPRESSED_NVFP4
            elif part == "weight_scale_2" or (part == "weight" and stored == "U8"):
                layers[layer] = MODELOPT
            elif part in FOREIGN_PARTS:
                raise NotImplementedError(f"{name} belongs to a scheme other than plain NVFP4")
        return layers

    def _refuse_other_codes(self) -> None:
        """Quantised tensors that belong to no layer would be left out, or read as numbers."""
        known = {name for layer in self._dialects for name in self._names(layer)}
        scaled = {name.rpartition(".")[0] for name in self._files if _is_scale(name)}
        for name in sorted(self._files.keys() - known):
            if name.endswith(_UNNEEDED_PARTS):
                continue
            header = self._header(name)
            is_codes = (
                header.get_dtype() in _INTEGER_CODES
                and len(header.get_shape()) > 1
                and name.rpartition(".")[0] in scaled
                and not _is_scale(name)
            )
            if is_codes or header.get_dtype() == "F4" or name.endswith(_PACKED_ENDINGS):
                raise NotImplementedError(
                    f"{name} belongs to a scheme other than plain NVFP4, whose layers have "
                    f"{', '.join(MODELOPT.parts)} or {', '.join(COMPRESSED_NVFP4.parts)}"
                )

    def _names(self, layer: str) -> tuple[str, ...]:
        return self._dialects.get(layer, MODELOPT).names(f"{layer}." if layer else "")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def _tensor(self, name: str) -> Tensor:
        if name not in self._files:
            raise ValueError(f"{name} is missing from {self.path}")
        self.unread.discard(name)
        # A tensor is a view of the mapped file, which a copy neither follows nor keeps mapped.
        tensor: Tensor = self._shards[self._files[name]].get_tensor(name)
        return tensor.clone()

    def matrix(self, layer: str, device: torch.device | str | int = "cpu") -> NVFP4:
        """One of `layers`, in the plain layout."""
        dialect, prefix = self._dialects.get(layer, MODELOPT), f"{layer}." if layer else ""
        tensors = {name: self._tensor(name).to(device) for name in self._names(layer)}
        return cast(NVFP4, dialect.matrix(tensors, prefix))

    def dense(self, name: str) -> Tensor:
        """A tensor that is not NVFP4. An FP8 weight is decoded, whatever its scales' layout."""
        x = self._tensor(name)
        scale = f"{name}_scale_inv" if f"{name}_scale_inv" in self else f"{name}_scale"
        if x.dtype == torch.float8_e4m3fn:
            x = decode_fp8(x, self._tensor(scale), scale)
        elif scale in self:
            raise NotImplementedError(f"{name} is quantised as {x.dtype}; expected NVFP4 or FP8")
        if x.isnan().any():
            raise ValueError(f"{name} is NaN at {x.isnan().nonzero()[0].tolist()}")
        return x


def load_nvfp4(
    path: str | os.PathLike[str], *, device: torch.device | str | int = "cpu"
) -> dict[str, NVFP4]:
    """The NVFP4 matrices of a safetensors file or folder, by layer name, in the plain layout.

    Layers in 16 bits or FP8 are left out. A missing, misshapen or NaN tensor raises ValueError,
    and another scheme NotImplementedError; both name the culprit.
    """
    with Checkpoint(path) as checkpoint:
        if not checkpoint.layers:
            raise ValueError(f"{checkpoint.path} holds no NVFP4 layer")
        return {layer: checkpoint.matrix(layer, device) for layer in checkpoint.layers}
