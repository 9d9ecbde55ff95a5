tilefish_image(attention_merge attention/merge.cu)
