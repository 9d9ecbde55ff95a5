if(NOT TILEFISH_HAS_CUDA)
  message(FATAL_ERROR "TILEFISH_LADDER needs nvcc 12.4 or later and TILEFISH_CUDA=ON")
endif()
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
enable_language(CUDA)

add_executable(ladder ladder.cu)
target_link_libraries(ladder PRIVATE tilefish CUDA::cublasLt)
set_target_properties(ladder PROPERTIES
  CUDA_STANDARD 17 CUDA_ARCHITECTURES "80;90-real"
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} BUILD_RPATH_USE_ORIGIN ON)
