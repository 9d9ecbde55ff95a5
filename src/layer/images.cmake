tilefish_image(layer layer/kernels.cu)
