"""The quantisation config that selects Tilefish's loader."""

from collections.abc import Collection
from typing import Any, Literal

import torch
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import quantize
from ._attention import NAME


class TilefishConfig(QuantizationConfigMixin):
    """Pass it to `from_pretrained` as `quantization_config`.

    Args:
        format: quantises a 16-bit checkpoint while it loads. A 4-bit checkpoint needs none.
        precision: "fp8" lets the 4-bit layers round to e4m3, if that should be faster.
        skip: names of modules to leave in 16 bits, with all that is inside them; * is a wildcard.
        options: those of `quantize`, such as `group_size`.
    """

    def __init__(
        self,
        format: Literal["nvfp4", "mxfp4", "int4"] | None = None,
        *,
        precision: Literal["exact", "fp8"] = "exact",
        skip: Collection[str] = (),
        **options: Any,
    ) -> None:
        if precision not in ("exact", "fp8"):
            raise ValueError(f"precision is {precision!r}; expected 'exact' or 'fp8'")
        if isinstance(skip, str):
            raise TypeError(f"skip is {skip!r}; expected a collection of names")
        if format is not None:  # so that a bad option raises now, not after a download
            quantize(torch.ones(1, 128, device="cpu"), format, **options)
        elif skip or options:
            raise ValueError(f"{next(iter(options), 'skip')} is given; expected a format with it")
        self.quant_method: Any = NAME
        self.format, self.precision = format, precision
        self.skip, self.options = list(skip), options

    def to_dict(self) -> dict[str, Any]:
        own = {
            name: getattr(self, name) for name in ("quant_method", "format", "precision", "skip")
        }
        return own | {
            name: str(x).removeprefix("torch.") if isinstance(x, torch.dtype) else x
            for name, x in self.options.items()
        }

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        settings = {name: x for name, x in config_dict.items() if name != "quant_method"}
        if isinstance(settings.get("scale_dtype"), str):
            settings["scale_dtype"] = getattr(torch, settings["scale_dtype"])
        config: Any = cls(**settings)
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config
