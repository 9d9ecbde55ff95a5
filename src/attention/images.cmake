tilefish_typed_images(attention attention/sm90.cu)
tilefish_image(attention_merge attention/merge.cu)
