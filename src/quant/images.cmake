tilefish_image(quant_convert quant/convert.cu)
