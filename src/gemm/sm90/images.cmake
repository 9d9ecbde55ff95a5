tilefish_typed_images(gemm_sm90 gemm/sm90/kernel.cu)
tilefish_image(gemm_sm90_fp8 gemm/sm90/kernel.cu)
tilefish_typed_images(gemm_sm90_narrow gemm/sm90/narrow.cu)
