"""`load_model`: `from_pretrained` for a 4-bit folder, with every fault an error."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils import logging

from .. import Checkpoint
from ._attention import NAME
from ._config import TilefishConfig


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    hidden = not shown and logging.is_progress_bar_enabled()
    if hidden:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hidden:
            logging.enable_progress_bar()


@contextmanager
def _standard_names(folder: Path) -> Iterator[Path]:
    """The folder, or links to its files with the index that transformers needs to find them."""
    index = "model.safetensors.index.json"
    shards = sorted(file.name for file in folder.glob("*.safetensors"))
    if not shards:
        raise FileNotFoundError(f"{folder} holds no .safetensors file")
    if shards == ["model.safetensors"]:
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        links = {file.name: file.name for file in folder.iterdir() if file.name != index}
        links["model.safetensors"] = "whole.safetensors"  # or it would be preferred to the index
        for file, link in links.items():
            if (folder / file).exists():
                Path(name, link).symlink_to((folder / file).absolute())
        places = Checkpoint.read_index(folder) or {shard: shard for shard in shards}
        places = {tensor: links.get(shard, shard) for tensor, shard in places.items()}
        Path(name, index).write_text(json.dumps({"metadata": {}, "weight_map": places}))
        try:
            yield Path(name)
        except (ValueError, NotImplementedError) as error:  # the links are about to go
            error.args = tuple(
                x.replace(name, str(folder)) if isinstance(x, str) else x for x in error.args
            )
            raise


def _loader(auto_class: Any, config: Any) -> Any:
    kind = type(config)
    sees = kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if auto_class is AutoModelForCausalLM and sees:
        return AutoModelForImageTextToText
    if hasattr(auto_class, "from_pretrained"):
        return auto_class
    with torch.device("meta"):
        return type(auto_class.from_config(config))


def _check(model: Any, report: dict[str, Any], folder: Path) -> None:
    if report["missing_keys"]:
        raise ValueError(f"{min(report['missing_keys'])} is missing from {folder}")
    if report["mismatched_keys"]:
        name, found, expected = min(report["mismatched_keys"])
        raise ValueError(f"{name} holds {list(found)} values; the model has {list(expected)}")
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if x.is_floating_point() and x.isnan().any():
            raise ValueError(f"{name} is NaN at {x.isnan().nonzero()[0].tolist()}")
    if unread := sorted(report["unexpected_keys"]):
        warnings.warn(
            f"the model has no place for {len(unread)} tensors: {', '.join(unread[:5])}",
            stacklevel=3,
        )


def load_model(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    attn_implementation: str = NAME,
    auto_class: Any = AutoModelForCausalLM,
    progress: bool = True,
) -> Any:
    """The transformers model in a folder with 4-bit or block-sparse layers, ready for inference.

    Unlike `from_pretrained`, it raises ValueError for any missing or NaN tensor, and needs no
    accelerate to reach `device`.

    Args:
        dtype: of activations and of the other weights; fp16 if the checkpoint's is, else bf16.
        auto_class: the transformers class that builds the model from its configuration.
        progress: show a progress bar on stderr.
    """
    folder = Path(path)
    if not (folder / "config.json").is_file():
        fault = "has no config.json" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {fault}; expected a model's folder")
    config = AutoConfig.from_pretrained(folder)
    if dtype is None:
        dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    if dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"dtype is {dtype}; expected float16 or bfloat16")
    loader = _loader(auto_class, config)

    def load(attention: str, source: Path) -> Any:
        ours = TilefishConfig()
        vars(ours)["_device"] = torch.device(device)
        return loader.from_pretrained(
            source, config=config, dtype=dtype, attn_implementation=attention,
            quantization_config=ours, ignore_mismatched_sizes=True, output_loading_info=True,
        )  # fmt: skip

    with _progress_bars(progress), _standard_names(folder) as source:
        try:
            model, report = load(attn_implementation, source)
        except KeyError as error:
            # A model with attention classes of its own looks ours up among them.
            if error.args != (NAME,):
                raise
            warnings.warn(
                f"{config.model_type} uses its own attention, not Tilefish's", stacklevel=2
            )
            model, report = load("eager", source)
    _check(model, report, folder)
    # transformers would refuse to cast a model that is marked as quantised.
    del model.hf_quantizer, model.quantization_method, model.config.quantization_config
    model.is_quantized = False
    model.name_or_path = model.config.name_or_path = str(folder)
    return model
