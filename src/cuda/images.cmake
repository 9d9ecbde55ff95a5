tilefish_image(probe cuda/sm90/probe.cu)
