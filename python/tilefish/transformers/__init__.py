"""Tilefish in Hugging Face transformers. Importing it adds `attn_implementation="tilefish"`, with
which `from_pretrained` also loads 4-bit checkpoints into Tilefish's modules."""

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, modeling_utils
from transformers.quantizers import register_quantization_config, register_quantizer

from ._attention import NAME, attention_forward
from ._config import TilefishConfig
from ._loading import load_model
from ._masks import make_mask
from ._quantizer import Quantizer, choosing_ours
from ._saving import saving_ours

AttentionInterface.register(NAME, attention_forward)
# Without a mask function of the same name, transformers passes no mask, and padding is lost.
AttentionMaskInterface.register(NAME, make_mask)
register_quantization_config(NAME)(TilefishConfig)
register_quantizer(NAME)(Quantizer)
modeling_utils.get_hf_quantizer = choosing_ours(modeling_utils.get_hf_quantizer)
PreTrainedModel.save_pretrained = saving_ours(PreTrainedModel.save_pretrained)  # type: ignore[method-assign]

__all__ = ["TilefishConfig", "attention_forward", "load_model"]
