tilefish_image(gemm_sm100 gemm/sm100/kernel.cu)
