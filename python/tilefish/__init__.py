"""Fused attention, 4-bit GEMM, experts and block-sparse GEMM on PyTorch tensors, for inference.

Each function runs where its tensors live, and on a GPU on PyTorch's current stream.
"""

from . import _native, nn
from ._attention import attention, attention_varlen, merge_attention
from ._block_sparse import BlockSparse, bsr_matmul
from ._blocks import prune_blocks
from ._checkpoint import Checkpoint, load_nvfp4
from ._formats import INT4, MXFP4, quantize
from ._gemm import ClampedSiLU, gemm
from ._key_blocks import KeyBlocks
from ._layer import add_rms_norm, kv_append
from ._moe import moe
from ._nvfp4 import NVFP4, quantize_nvfp4
from ._nvfp4_gemm import nvfp4_dual_gemm, nvfp4_gemm, nvfp4_grouped_gemm
from ._quantized import Quantized
from ._routing import route_sdpa
from ._sdpa import scaled_dot_product_attention
from ._torch import variants
from ._tuning import load_tuning

__version__ = _native.version()

__all__ = [
    "INT4",
    "MXFP4",
    "NVFP4",
    "BlockSparse",
    "Checkpoint",
    "ClampedSiLU",
    "KeyBlocks",
    "Quantized",
    "add_rms_norm",
    "attention",
    "attention_varlen",
    "bsr_matmul",
    "gemm",
    "kv_append",
    "load_nvfp4",
    "load_tuning",
    "merge_attention",
    "moe",
    "nn",
    "nvfp4_dual_gemm",
    "nvfp4_gemm",
    "nvfp4_grouped_gemm",
    "prune_blocks",
    "quantize",
    "quantize_nvfp4",
    "route_sdpa",
    "scaled_dot_product_attention",
    "variants",
]
