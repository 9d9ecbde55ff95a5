tilefish_typed_images(gemm_sm80 gemm/sm80/kernel.cu)
