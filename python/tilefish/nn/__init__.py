"""Inference modules with NVFP4 or block-sparse weights, and the conversion of a model's MLPs."""

from ._block_sparse import BlockSparseLinear
from ._convert import convert_mlps, fuse_mlps
from ._dense import stacked_activation
from ._nvfp4 import NVFP4Experts, NVFP4GatedMLP, NVFP4Linear

__all__ = [
    "BlockSparseLinear",
    "NVFP4Experts",
    "NVFP4GatedMLP",
    "NVFP4Linear",
    "convert_mlps",
    "fuse_mlps",
    "stacked_activation",
]
