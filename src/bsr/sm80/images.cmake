tilefish_typed_images(bsr_sm80 bsr/sm80/kernel.cu)
