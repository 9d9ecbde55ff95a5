tilefish_image(gemm_stage gemm/stage.cu)
