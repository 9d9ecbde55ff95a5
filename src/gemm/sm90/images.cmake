tilefish_typed_images(gemm_sm90 gemm/sm90/kernel.cu)
