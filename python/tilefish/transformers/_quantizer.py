"""Tilefish's quantiser in transformers, and the choice of the loads that get it."""

import re
import tempfile
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import logging

from .. import Checkpoint, dialects
from ..nn import fuse_mlps
from ._attention import NAME, PAGED_NAME
from ._config import TilefishConfig
from ._reading import Reading
from ._rounding import Rounding
from ._stored import FOUR_BITS, is_ours, quantised_layers, read_headers, refuse_codes, shadowed

_logger = logging.get_logger(f"transformers.{NAME}")


class Quantizer(HfQuantizer):
    """`settings` are those that the checkpoint's config holds."""

    quantization_config: TilefishConfig

    def __init__(self, quantization_config: TilefishConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.settings: dict[str, Any] | None = kwargs.get("settings")
        self._load: Any = None
        self._scratch: Any = None

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype in (torch.float16, torch.bfloat16):
            return dtype
        _logger.warning(f"Tilefish's layers take 16 bits, so the model is bfloat16, not {dtype}.")
        return torch.bfloat16

    def update_device_map(self, device_map: Any) -> Any:
        # load_model's device comes this way, since transformers wants accelerate for a map.
        device = vars(self.quantization_config).pop("_device", None)
        return device_map if device is None else {"": device}

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """A 4-bit weight has no place in the state from which accelerate restores a module."""
        if self._load is None or not isinstance(device_map, dict):
            return
        places = {name: str(device) for name, device in device_map.items()}
        away = {"disk", "cpu"} if {*places.values()} - {"disk", "cpu"} else {"disk"}
        for name in (name for name, place in places.items() if place in away):
            inside = (x for x in self._load.modules if f"{x}.".startswith(name and f"{name}."))
            if module := next(inside, None):
                raise NotImplementedError(
                    f"device_map offloads {module} to {places[name]}; expected quantised layers "
                    "on the device that runs them"
                )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise NotImplementedError("transformers cannot shard Tilefish's layers across ranks")
        self._model, self._device_map = model, kwargs.get("device_map")
        files, config = checkpoint_files or [], self.quantization_config
        headers = read_headers([str(file) for file in files])
        if meant := shadowed(headers):  # transformers takes the last copy that it reads
            self._scratch = tempfile.TemporaryDirectory()
            files.append(f"{self._scratch.name}/meant.safetensors")
            save_file(meant, files[-1])
            headers |= read_headers(files[-1:])
        tensors = {name: x for header in headers.values() for name, x in header.items()}
        folder = Path(files[0]).parent if files else None
        own_file = Checkpoint.modelopt_settings(folder) if folder else None
        if own_file:
            dialects.dialects_of(own_file)
        layers = list(quantised_layers(tensors, self.settings or own_file))
        formats = {layer.format for layer in layers}
        if config.format and formats and formats & FOUR_BITS != {config.format}:
            raise ValueError(
                f"format is {config.format!r}, and {folder} is already quantised, as "
                f"{' and '.join(sorted(formats))}; expected no format, or a 16-bit checkpoint"
            )
        if not formats:
            refuse_codes(tensors)
        if not (config.format or files):
            raise NotImplementedError("4-bit layers are read from files; expected no state_dict")
        if not (config.format or formats - {"fp8"}):
            raise ValueError(
                f"{folder} holds no NVFP4 layer, nor an MXFP4 or INT4 one; to quantise a 16-bit "
                "checkpoint, pass quantization_config=TilefishConfig('nvfp4')"
            )
        if formats and (config.skip or config.options):
            raise ValueError(f"{folder} is already quantised; expected no skip and no options")
        self.pre_quantized = bool(formats)
        self._load = Reading(model, tensors, layers) if formats else None
        self._planned = False

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """Only now are the names known that transformers gives to stored tensors."""
        if getattr(self, "_planned", True):  # an adapter's weights come this way too
            return weight_conversions
        self._planned = True
        if self.pre_quantized:
            weight_conversions = self._load.conversions(weight_conversions)
        else:
            self._load = Rounding(self._model, self.quantization_config)
        self._outline = self._model.state_dict()
        self.validate_environment(device_map=self._device_map)
        return weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return isinstance(self._load, Rounding) and self._load.takes(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 9 / 16 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._load

    def _settle_dense_tensors(self, model: Any) -> None:
        """With a quantiser, transformers 5.17 checks no shape, and casts no renamed tensor."""
        wide = model._get_dtype_plan(model.config.dtype)
        for name, x in model.state_dict(keep_vars=True).items():
            slot = self._outline[name]
            if name.rpartition(".")[2].startswith("stored_"):
                continue
            if x.shape != slot.shape:
                raise ValueError(
                    f"{name} holds {list(x.shape)} values; the model has {list(slot.shape)}"
                )
            kept = (t for key, t in wide.items() if re.search(key.replace("*", ".*"), name))
            if x.is_floating_point() and x.dtype != (dtype := next(kept, slot.dtype)):
                x.data = x.data.to(dtype)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._settle_dense_tensors(model)
        hooks = {name: x._hf_hook for name, x in model.named_modules() if hasattr(x, "_hf_hook")}
        self._load.finish(self.quantization_config.precision)
        fuse_mlps(model)
        for name, module in model.named_modules():
            if name in hooks and not hasattr(module, "_hf_hook"):  # it moves inputs between GPUs
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(module, hooks[name])
        model.requires_grad_(False)
        if self._scratch is not None:
            self._scratch.cleanup()
        self._load = self._model = self._scratch = None
        self._outline = {}
        return model


def _stored_settings(config: Any) -> dict[str, Any] | None:
    for holder in (config, config.get_text_config(decoder=True)):
        if settings := getattr(holder, "quantization_config", None):
            return dict(settings if isinstance(settings, dict) else settings.to_dict())
    return None


def _reorders_columns(settings: dict[str, Any]) -> bool:
    """For settings that `dialects_of` has accepted."""
    is_compressed = settings["quant_method"] == "compressed-tensors"
    groups = ((is_compressed and settings.get("config_groups")) or {}).values()
    orders = [(x.get("weights") or {}).get("actorder") for x in groups if isinstance(x, dict)]
    grouped = settings.get("group_size") != -1 and not settings.get("static_groups")
    return bool(settings.get("desc_act") and grouped) or any(x in ("group", True) for x in orders)


def _serves(config: Any, settings: dict[str, Any] | None) -> bool:
    """Whether a load that names our attention, and no quantisation config, gets our loader."""
    if settings is None:
        return bool(config.name_or_path) and is_ours(Path(config.name_or_path))
    method = str(getattr(settings.get("quant_method"), "value", settings.get("quant_method")))
    if method not in AUTO_QUANTIZER_MAPPING:
        return "quant_algo" in settings or method.startswith("modelopt")
    if method not in {dialect.method for dialect in dialects.DIALECTS}:
        return method == NAME
    try:
        found = dialects.dialects_of(settings)
        if _reorders_columns(settings):
            raise NotImplementedError("the columns are in activation order")
        if method == "awq" and config.model_type in AWQ_SCALES_MAPPINGS:
            raise NotImplementedError(f"AWQ scales the activations of {config.model_type}")
        return bool(found)
    except NotImplementedError as reason:
        warnings.warn(f"transformers' own {method} layers are used, since {reason}", stacklevel=4)
        return False


def choosing_ours(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function with which `from_pretrained` picks a quantiser.

    That goes by the checkpoint's `quant_method` alone. Taking over those names would change every
    load, and it refuses a caller's config of another class.
    """

    @wraps(choose)
    def wrapper(config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(asked, dict) and asked.get("quant_method") == NAME:
            asked = TilefishConfig.from_dict(asked)
        attention = config.get_text_config(decoder=True)._attn_implementation
        named = asked is None and attention in (NAME, PAGED_NAME)
        settings = _stored_settings(config) if named or isinstance(asked, TilefishConfig) else None
        if named and not kwargs.get("gguf_file") and _serves(config, settings):
            asked = TilefishConfig()
        if not isinstance(asked, TilefishConfig):
            return choose(config, asked, device_map, *args, **kwargs)
        if settings and settings.get("quant_method") == NAME:  # the config of a loaded model
            asked, settings = TilefishConfig.from_dict(settings) if named else asked, None
        if settings:
            dialects.dialects_of(settings)  # a refusal should come before the download
        vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
        config.quantization_config = asked
        quantizer = Quantizer(asked, settings=settings)
        return quantizer, config, quantizer.update_device_map(device_map)

    return wrapper
