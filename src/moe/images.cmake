tilefish_image(moe moe/kernels.cu)
