tilefish_typed_images(attention_sm90 attention/sm90/kernel.cu)
tilefish_image(attention_sm90_fp8 attention/sm90/kernel.cu)
# At its usual level, ptxas reads so far ahead that the widest of these spills.
tilefish_image(attention_sm90_light attention/sm90/light.cu -Xptxas=--register-usage-level=2)
