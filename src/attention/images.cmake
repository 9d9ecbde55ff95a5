tilefish_image(attention_merge attention/merge.cu)
tilefish_image(attention_prepare attention/prepare.cu)
tilefish_image(attention_lists attention/lists.cu)
tilefish_image(attention_join attention/join.cu)
