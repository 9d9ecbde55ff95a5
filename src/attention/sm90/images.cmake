tilefish_typed_images(attention_sm90 attention/sm90/kernel.cu)
