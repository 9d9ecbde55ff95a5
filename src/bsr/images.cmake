tilefish_image(bsr_passes bsr/passes.cu)
