tilefish_typed_images(attention_sm90 attention/sm90/kernel.cu)
tilefish_image(attention_sm90_fp8 attention/sm90/kernel.cu)
