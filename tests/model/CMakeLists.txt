# A second library, and a command beside it, in which the Blackwell kernels are built for Hopper
# against the model.

if(NOT TILEFISH_HAS_CUDA OR "/src/gemm/sm100/" MATCHES "${tilefish_left_out}")
  skipped_test(model "this build has no Blackwell kernels")
  return()
endif()

add_library(model_library SHARED host.c
            "$<FILTER:$<TARGET_OBJECTS:tilefish_objects>,EXCLUDE,/images/gemm_sm1[02]0\\.c>")
add_dependencies(model_library tilefish_objects)
target_include_directories(model_library PRIVATE
                           $<TARGET_PROPERTY:tilefish_objects,INTERFACE_INCLUDE_DIRECTORIES>)
target_include_directories(model_library SYSTEM PRIVATE ${TILEFISH_CUDA_INCLUDE})
target_link_libraries(model_library PRIVATE OpenMP::OpenMP_C Threads::Threads m ${CMAKE_DL_LIBS})
target_link_options(model_library PRIVATE
                    LINKER:--no-undefined,--wrap=tlf_choose_family,--wrap=tlf_cuda_launch)
set_target_properties(model_library PROPERTIES OUTPUT_NAME tilefish
                      SOVERSION ${PROJECT_VERSION_MAJOR})

foreach(family sm100 sm120)
  tilefish_targets_of(gemm/${family}/kernel.cu)
  set(targets -gencode=arch=compute_90a,code=sm_90a)
  tilefish_embed(model_library gemm_${family} ${CMAKE_CURRENT_SOURCE_DIR}/${family}.cu)
endforeach()

# The command looks for the library in its own folder.
add_custom_command(OUTPUT tilefish DEPENDS tilefish_cli
                   COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:tilefish_cli> tilefish)
add_custom_target(model ALL DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/tilefish model_library)

add_test(NAME model COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/check.sh
                            ${CMAKE_CURRENT_BINARY_DIR}/tilefish)
set_tests_properties(model PROPERTIES SKIP_RETURN_CODE 77)
