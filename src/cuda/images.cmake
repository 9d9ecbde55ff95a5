tilefish_image(probe cuda/probe.cu)
