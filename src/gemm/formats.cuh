// The weights that variants.def can name.
#pragma once

#include "quant/int4.cuh"
#include "quant/lookup.cuh"

using Format_raw = Nvfp4<TLF_PLAIN>;
using Format_prepacked = Nvfp4<TLF_PREPACKED_V1>;
using Format_nvfp4 = Nvfp4<TLF_PREPACKED_V2>;
using Format_mxfp4 = Mxfp4;
using Format_int4 = Int4;
