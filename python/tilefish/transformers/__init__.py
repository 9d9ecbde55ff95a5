"""Tilefish in Hugging Face transformers. Importing it adds `attn_implementation="tilefish"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import NAME, attention_forward
from ._loading import load_model
from ._masks import make_mask

AttentionInterface.register(NAME, attention_forward)
# Without a mask function of the same name, transformers passes no mask, and padding is lost.
AttentionMaskInterface.register(NAME, make_mask)

__all__ = ["attention_forward", "load_model"]
