tilefish_typed_images(nvfp4 nvfp4/sm90.cu)
tilefish_typed_images(nvfp4_sm80 nvfp4/sm80.cu)
tilefish_image(nvfp4_stage nvfp4/stage.cu)
tilefish_image(nvfp4_convert nvfp4/convert.cu)
