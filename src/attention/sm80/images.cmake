# The large tiles use every register. At its usual level, ptxas reads so far ahead that it spills.
tilefish_typed_images(attention_sm80 attention/sm80/kernel.cu -Xptxas=--register-usage-level=2)
