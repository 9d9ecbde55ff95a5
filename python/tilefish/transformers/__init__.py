"""Tilefish in Hugging Face transformers. Importing it adds `attn_implementation="tilefish"`."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from ._attention import NAME, attention_forward
from ._loading import load_model

AttentionInterface.register(NAME, attention_forward)
# Without a mask function of the same name, transformers passes no mask, and padding is lost.
AttentionMaskInterface.register(NAME, sdpa_mask)

__all__ = ["attention_forward", "load_model"]
