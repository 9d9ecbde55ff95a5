"""Tilefish in Hugging Face transformers. Importing it adds `attn_implementation="tilefish"`, with
which `from_pretrained` also loads 4-bit checkpoints into Tilefish's modules."""

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, modeling_utils
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.quantizers import register_quantization_config, register_quantizer

from ._attention import NAME, PAGED_NAME, attention_forward
from ._batching import HAS_HOOK, keeping_ours, paged_forward
from ._config import TilefishConfig
from ._loading import load_model
from ._masks import make_mask
from ._optimize import optimize
from ._quantizer import Quantizer, choosing_ours
from ._saving import saving_ours

AttentionInterface.register(NAME, attention_forward)
# Without a mask function of the same name, transformers passes no mask, and padding is lost.
AttentionMaskInterface.register(NAME, make_mask)
if HAS_HOOK:
    AttentionInterface.register(PAGED_NAME, paged_forward)
register_quantization_config(NAME)(TilefishConfig)
register_quantizer(NAME)(Quantizer)

# transformers has no registry for these three. Each wrapper passes on whatever is not ours.
modeling_utils.get_hf_quantizer = choosing_ours(modeling_utils.get_hf_quantizer)
PreTrainedModel.save_pretrained = saving_ours(PreTrainedModel.save_pretrained)  # type: ignore[method-assign]
ContinuousBatchingManager.switch_to_cb_friendly_attn = keeping_ours(  # type: ignore[method-assign]
    ContinuousBatchingManager.switch_to_cb_friendly_attn
)

__all__ = ["TilefishConfig", "attention_forward", "load_model", "optimize"]
