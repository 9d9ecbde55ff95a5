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
    "GPUs that get machine code of the portable kernels besides the families' own, such as 86;89")

set(tilefish_family_header ${PROJECT_SOURCE_DIR}/src/core/family.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tilefish_family_header})
file(READ ${tilefish_family_header} tilefish_families)
string(REGEX MATCHALL "X\\(sm[0-9]+, [^)]+" tilefish_families "${tilefish_families}")

# A target such as sm_100f needs nvcc 12.9. Under an older one, those families' folders are left out.
set(tilefish_left_out "^$")
if(TILEFISH_HAS_CUDA AND CUDAToolkit_VERSION VERSION_LESS 12.9)
  foreach(row ${tilefish_families})
    if(row MATCHES "(sm[0-9]+), [0-9]+f")
      string(APPEND tilefish_left_out "|/src/[a-z]+/${CMAKE_MATCH_1}/")
      message(STATUS "Tilefish: no ${CMAKE_MATCH_1} kernels, which need nvcc 12.9 or later")
    endif()
  endforeach()
endif()

# A source in a family's folder is compiled for that family, and any other for all that are tried.
# The last family is portable. Its machine code also covers the GPUs of the untried ones, and all of
# it comes from the one PTX, as the driver's own would.
function(tilefish_targets_of source)
  set(targets)
  set(extra_targets)
  set(family_bits 0)
  set(bit 1)
  set(extra ${TILEFISH_EXTRA_ARCHS})
  list(GET tilefish_families -1 portable)
  foreach(row ${tilefish_families})
    string(REGEX MATCH "(sm[0-9]+), (([0-9]+)[a-z]?)" _ "${row}")
    set(name ${CMAKE_MATCH_1})
    set(target ${CMAKE_MATCH_2})
    set(number ${CMAKE_MATCH_3})
    if(source MATCHES "/${name}/" OR NOT (source MATCHES "/sm[0-9]+/" OR row MATCHES "UNTRIED"))
      math(EXPR family_bits "${family_bits} + ${bit}")
      list(APPEND targets -gencode=arch=compute_${target},code=sm_${target})
      list(REMOVE_ITEM extra ${number})
      if(row STREQUAL portable)
        list(REMOVE_DUPLICATES extra)
        list(TRANSFORM extra PREPEND -gencode=arch=compute_${target},code=sm_
             OUTPUT_VARIABLE extra_targets)
        list(APPEND targets -gencode=arch=compute_${target},code=compute_${target})
      endif()
    elseif(row MATCHES "UNTRIED" AND NOT "/src/gemm/${name}/" MATCHES "${tilefish_left_out}")
      list(APPEND extra ${number})
    endif()
    math(EXPR bit "2 * ${bit}")
  endforeach()
  set(family_bits ${family_bits} PARENT_SCOPE)
  set(targets ${targets} PARENT_SCOPE)
  set(extra_targets ${extra_targets} PARENT_SCOPE)
endfunction()

# Further arguments go to nvcc.
function(tilefish_fatbin fatbin source)
  cmake_path(GET fatbin STEM name)
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${CMAKE_COMMAND} -DFATBIN=${fatbin} -DLENIENT=${tilefish_lenient}
            -P ${PROJECT_SOURCE_DIR}/cmake/CompileKernels.cmake
            -- ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++17 -O3 -Xptxas=-v
            -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include ${ARGN}
            -MD -MF ${fatbin}.d ${source} -o ${fatbin}
    DEPENDS ${source} ${PROJECT_SOURCE_DIR}/cmake/CompileKernels.cmake
    DEPFILE ${fatbin}.d
    COMMENT "Compiling kernels: ${name}"
    VERBATIM)
endfunction()

# Gives `library` the tlf_image `tlf_image_<name>`, by what tilefish_targets_of() set in the caller.
# Further arguments go to nvcc.
#
# Code for the extra targets is compressed, to keep the library small. The rest stays readable for
# tests and benchmarks. nvcc compresses all or nothing, so the image joins the entries of two fatbins.
function(tilefish_embed library name source)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/images/${name})
  set(wrapper ${stem}.c)
  set(contents ".byte 0")
  if(TILEFISH_HAS_CUDA)
    set(fatbins ${stem}.fatbin)
    tilefish_fatbin(${stem}.fatbin ${source} ${targets} ${ARGN})
    if(extra_targets)
      list(APPEND fatbins ${stem}_extra.fatbin)
      tilefish_fatbin(${stem}_extra.fatbin ${source} ${extra_targets} -Xfatbin=-compress-all ${ARGN})
    endif()
    # A fatbin's header has 16 bytes, and ends in the size of its entries.
    set(contents ".incbin \\\"${stem}.fatbin\\\", 0, 8; .quad 2f - 1f; 1:")
    foreach(fatbin ${fatbins})
      string(APPEND contents " .incbin \\\"${fatbin}\\\", 16;")
    endforeach()
    string(APPEND contents " 2:")
    set_source_files_properties(${wrapper} PROPERTIES OBJECT_DEPENDS "${fatbins}")
  endif()
  configure_file(${PROJECT_SOURCE_DIR}/cmake/image.c.in ${wrapper} @ONLY)
  target_sources(${library} PRIVATE ${wrapper})
endfunction()

# The same for Tilefish itself, from a source under src.
function(tilefish_image name source)
  tilefish_targets_of(${source})
  tilefish_embed(tilefish_objects ${name} ${PROJECT_SOURCE_DIR}/src/${source} ${ARGN})
endfunction()

# One image per 16-bit type, `<name>_f16` and `<name>_bf16`, with TLF_ELEMENT set to it.
function(tilefish_typed_images name source)
  foreach(type f16 bf16)
    tilefish_image(${name}_${type} ${source} -DTLF_ELEMENT=${type} ${ARGN})
  endforeach()
endfunction()
