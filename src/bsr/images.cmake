tilefish_image(bsr_passes bsr/passes.cu)
tilefish_typed_images(bsr_sm90 bsr/sm90.cu)
tilefish_typed_images(bsr_sm80 bsr/sm80.cu)
