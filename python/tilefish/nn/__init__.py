"""Inference modules with 4-bit or block-sparse weights, and the conversion of a model's MLPs."""

from ._block_sparse import BlockSparseLinear
from ._convert import convert_mlps, fuse_mlps
from ._dense import StackedForm, stacked_form
from ._joined import LinearPart, join_linears
from ._nvfp4 import NVFP4Experts, NVFP4GatedMLP, NVFP4Linear
from ._quantized import Experts, GatedMLP, QuantizedLinear

__all__ = [
    "BlockSparseLinear",
    "Experts",
    "GatedMLP",
    "LinearPart",
    "NVFP4Experts",
    "NVFP4GatedMLP",
    "NVFP4Linear",
    "QuantizedLinear",
    "StackedForm",
    "convert_mlps",
    "fuse_mlps",
    "join_linears",
    "stacked_form",
]
