tilefish_image(probe cuda/sm90_probe.cu)
