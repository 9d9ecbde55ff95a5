tilefish_typed_images(bsr_sm90 bsr/sm90/kernel.cu)
