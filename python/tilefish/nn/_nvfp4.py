"""The modules that take only NVFP4. Pickles name them here."""

from .._nvfp4 import NVFP4
from ._quantized import Experts, GatedMLP, QuantizedLinear
from ._weight import QuantizedWeight

NVFP4Weight = QuantizedWeight


class NVFP4Linear(QuantizedLinear):
    """A `QuantizedLinear` with an NVFP4 weight."""

    _WEIGHT = NVFP4


class NVFP4GatedMLP(GatedMLP):
    """A `GatedMLP` of three `NVFP4Linear`."""

    _LINEAR = NVFP4Linear


class NVFP4Experts(Experts):
    """`Experts` with NVFP4 weights."""

    _WEIGHT = NVFP4
