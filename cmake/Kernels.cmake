# Compiles .cu files to fatbins and embeds them. Without nvcc each image is empty, so the host code
# is the same in both builds.

set(TILEFISH_HAS_CUDA OFF)
if(TILEFISH_CUDA)
  find_package(CUDAToolkit 12.4 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(TILEFISH_HAS_CUDA ON)
    set(TILEFISH_CUDA_INCLUDE ${CUDAToolkit_INCLUDE_DIRS})
  endif()
endif()
if(TILEFISH_HAS_CUDA)
  message(STATUS "Tilefish: GPU kernels with nvcc ${CUDAToolkit_VERSION}")
else()
  message(STATUS "Tilefish: CPU only. GPU kernels need nvcc 12.4 or later and TILEFISH_CUDA=ON")
endif()

# Defines the tlf_image `tlf_image_<name>`. Further arguments go to nvcc.
function(tilefish_image name source)
  set(fatbin ${PROJECT_BINARY_DIR}/images/${name}.fatbin)
  set(wrapper ${PROJECT_BINARY_DIR}/images/${name}.c)
  set(contents ".byte 0")
  if(TILEFISH_HAS_CUDA)
    set(contents ".incbin \\\"${fatbin}\\\"")
    add_custom_command(
      OUTPUT ${fatbin}
      COMMAND ${CMAKE_COMMAND} -DFATBIN=${fatbin} -P ${PROJECT_SOURCE_DIR}/cmake/CompileKernels.cmake
              -- ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++17 -O3 -Xptxas=-v
              -gencode=arch=compute_90a,code=sm_90a -I${PROJECT_SOURCE_DIR}/src
              -I${PROJECT_SOURCE_DIR}/include ${ARGN} -MD -MF ${fatbin}.d
              ${PROJECT_SOURCE_DIR}/src/${source} -o ${fatbin}
      DEPENDS ${PROJECT_SOURCE_DIR}/src/${source} ${PROJECT_SOURCE_DIR}/cmake/CompileKernels.cmake
      DEPFILE ${fatbin}.d
      COMMENT "Compiling kernels: ${name}"
      VERBATIM)
    set_source_files_properties(${wrapper} PROPERTIES OBJECT_DEPENDS ${fatbin})
  endif()
  configure_file(${PROJECT_SOURCE_DIR}/cmake/image.c.in ${wrapper} @ONLY)
  target_sources(tilefish_objects PRIVATE ${wrapper})
endfunction()

# One image per 16-bit type, `<name>_f16` and `<name>_bf16`, with TLF_ELEMENT set to it.
function(tilefish_typed_images name source)
  foreach(type f16 bf16)
    tilefish_image(${name}_${type} ${source} -DTLF_ELEMENT=${type} ${ARGN})
  endforeach()
endfunction()
