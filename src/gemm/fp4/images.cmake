tilefish_image(gemm_arrange gemm/fp4/arrange.cu)
