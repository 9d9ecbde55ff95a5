"""The mask function that transformers calls, whether or not the model then calls our attention.

SDPA's masks are boolean, and are left out where causality alone says the same. A model that is not
written for them adds one to its logits, or sees the future without one. It gets eager's masks,
which are right for its own attention and for ours.
"""

import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import eager_mask, sdpa_mask

# These claim SDPA's contract, yet their layers misstate or lose causality if the mask is left out.
_ALWAYS_MASKED = (
    "aimv2_text_model", "doge", "phi4_multimodal_vision", "umt5", "videoprism_text_model",
)  # fmt: skip


def _models(config_class: type) -> list[Any]:
    """The most general model classes that take this configuration, or else its nearest base."""
    for kind in config_class.__mro__[: config_class.__mro__.index(PreTrainedConfig)]:
        found, classes = [], PreTrainedModel.__subclasses__()
        while classes:
            model: Any = classes.pop()
            if model.config_class is kind:
                found.append(model)
            else:
                classes += model.__subclasses__()
        if found:
            return found
    return []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _written_for_sdpa(config_class: type) -> bool:
    models = _models(config_class)
    for model in models:
        names = getattr(sys.modules.get(model.__module__), "__dict__", {})
        if "ALL_ATTENTION_FUNCTIONS" not in names:
            if any(name.endswith(("Attention", "AttentionLayer")) for name in names):
                message = f"{model.config_class.model_type} uses its own attention, not Tilefish's"
                warnings.warn(message, stacklevel=1)
            return False
    # Some do without SDPA only because it has no sinks or softcap.
    return bool(models) and all(
        model._supports_sdpa or (model._supports_flash_attn and model._supports_attention_backend)
        for model in models
    )


def gets_eager_masks(config: object) -> bool:
    return isinstance(config, PreTrainedConfig) and not _written_for_sdpa(type(config))


def make_mask(*args: Any, config: Any = None, **options: Any) -> Tensor | None:
    if gets_eager_masks(config):
        return eager_mask(*args, **options)
    if getattr(config, "model_type", None) in _ALWAYS_MASKED:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    elif getattr(config, "use_bidirectional_attention", None) is True:
        options["allow_is_causal_skip"] = False  # its layers are causal only through a mask
    return sdpa_mask(*args, **options)
