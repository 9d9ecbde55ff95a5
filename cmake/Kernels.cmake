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

# Several kernels fill their registers exactly under nvcc 13.0. If another version spills a few, its
# user should still get a working library.
set(tilefish_lenient ON)
if(CUDAToolkit_VERSION MATCHES "^13\\.0\\.")
  set(tilefish_lenient OFF)
endif()

set(TILEFISH_EXTRA_ARCHS "" CACHE STRING
    "GPUs that get machine code of the portable kernels besides sm_80, such as 89;120")

# A source's name says what it is compiled for: sm90*.cu for Hopper, sm80*.cu as portable code, and
# any other as both. All portable machine code comes from the one PTX, as the driver's own would.
function(tilefish_targets_of source)
  set(hopper 1)
  set(portable 1)
  if(source MATCHES "/sm90[^/]*$")
    set(portable 0)
  elseif(source MATCHES "/sm80[^/]*$")
    set(hopper 0)
  endif()
  set(archs 80 ${TILEFISH_EXTRA_ARCHS})
  list(REMOVE_DUPLICATES archs)
  set(targets)
  if(hopper)
    list(APPEND targets -gencode=arch=compute_90a,code=sm_90a)
    list(REMOVE_ITEM archs 90)
  endif()
  if(portable)
    list(TRANSFORM archs PREPEND -gencode=arch=compute_80,code=sm_)
    list(APPEND targets ${archs} -gencode=arch=compute_80,code=compute_80)
  endif()
  set(hopper ${hopper} PARENT_SCOPE)
  set(portable ${portable} PARENT_SCOPE)
  set(targets ${targets} PARENT_SCOPE)
endfunction()

# Defines the tlf_image `tlf_image_<name>`. Further arguments go to nvcc.
function(tilefish_image name source)
  set(fatbin ${PROJECT_BINARY_DIR}/images/${name}.fatbin)
  set(wrapper ${PROJECT_BINARY_DIR}/images/${name}.c)
  set(contents ".byte 0")
  tilefish_targets_of(${source})
  if(TILEFISH_HAS_CUDA)
    set(contents ".incbin \\\"${fatbin}\\\"")
    add_custom_command(
      OUTPUT ${fatbin}
      COMMAND ${CMAKE_COMMAND} -DFATBIN=${fatbin} -DLENIENT=${tilefish_lenient}
              -P ${PROJECT_SOURCE_DIR}/cmake/CompileKernels.cmake
              -- ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++17 -O3 -Xptxas=-v
              ${targets} -I${PROJECT_SOURCE_DIR}/src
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
