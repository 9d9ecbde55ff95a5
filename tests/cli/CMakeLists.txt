# The same command over a pretend GPU that can be told to go wrong.
add_executable(tilefish_cli_mock mock_driver.c mock_library.c)
target_link_libraries(tilefish_cli_mock PRIVATE tilefish_cli_objects)
set_target_properties(tilefish_cli_mock PROPERTIES ENABLE_EXPORTS ON C_VISIBILITY_PRESET default)
target_link_options(tilefish_cli_mock PRIVATE -Wl,--wrap=dlopen)
foreach(call cuda_device_count device_get variant_get attention attention_query attention_merge
        nvfp4_gemm nvfp4_gemm_query nvfp4_quantize nvfp4_quantize_query nvfp4_dequantize
        nvfp4_repack bsr_create bsr_update bsr_matmul bsr_matmul_query)
  target_link_options(tilefish_cli_mock PRIVATE -Wl,--wrap=tlf_${call})
endforeach()

add_test(NAME cli_check_cpu COMMAND tilefish_cli check --device cpu)
add_test(NAME cli_flags COMMAND ${CMAKE_COMMAND} -DCLI=$<TARGET_FILE:tilefish_cli>
         -P ${CMAKE_CURRENT_SOURCE_DIR}/flags.cmake)
add_test(NAME cli_mock_gpu COMMAND ${CMAKE_COMMAND} -DCLI=$<TARGET_FILE:tilefish_cli_mock>
         -P ${CMAKE_CURRENT_SOURCE_DIR}/mock_gpu.cmake)

# Threads that spin while they wait make these several times slower on a busy machine.
set_tests_properties(cli_check_cpu cli_flags cli_mock_gpu PROPERTIES
                     ENVIRONMENT OMP_WAIT_POLICY=passive)
