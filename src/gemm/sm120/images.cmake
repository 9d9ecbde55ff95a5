tilefish_image(gemm_sm120 gemm/sm120/kernel.cu)
