# The same command over a pretend GPU. `library` replaces the calls that follow it.
function(add_mock name library)
  add_executable(${name} mock_driver.c ${library})
  target_link_libraries(${name} PRIVATE tilefish_cli_objects)
  set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON C_VISIBILITY_PRESET default)
  target_link_options(${name} PRIVATE -Wl,--wrap=dlopen)
  foreach(call cuda_device_count device_get variant_get attention attention_query ${ARGN})
    target_link_options(${name} PRIVATE -Wl,--wrap=tlf_${call})
  endforeach()
endfunction()

set(mocks mock_library.c mock_products.c mock_rounding.c)
set(mocked attention_merge gemm gemm_query moe moe_query quantize quantize_query dequantize repack
           bsr_create bsr_update bsr_destroy bsr_matmul bsr_matmul_query bsr_product_create
           bsr_product_matmul bsr_product_matmul_query add_rms_norm kv_append)
add_mock(tilefish_cli_mock "${mocks}" ${mocked})
add_mock(tilefish_cli_tunable mock_tunable.c tuning_load tuning_load_text)

set(timer ${PROJECT_SOURCE_DIR}/bench/costs/time_candidates.c)
add_mock(time_candidates_mock "mock_tunable.c;${timer}" tuning_load tuning_load_text)
set_source_files_properties(${timer} PROPERTIES COMPILE_DEFINITIONS main=__wrap_main)
target_link_options(time_candidates_mock PRIVATE -Wl,--wrap=main)

# The example's own way to a GPU: its driver calls, and one graph for all its steps.
set(decoder ${PROJECT_SOURCE_DIR}/examples/decoder.c)
add_mock(decoder_mock "${mocks};${decoder}" ${mocked})
set_source_files_properties(${decoder} PROPERTIES COMPILE_DEFINITIONS main=__wrap_main)
target_link_options(decoder_mock PRIVATE -Wl,--wrap=main)
add_test(NAME decoder_example_mock_gpu COMMAND decoder_mock)
set_tests_properties(decoder_example_mock_gpu PROPERTIES
                     PASS_REGULAR_EXPRESSION "from one graph: correct")

add_test(NAME cli_check_cpu COMMAND tilefish_cli check --device cpu)
add_test(NAME cli_flags COMMAND ${CMAKE_COMMAND} -DCLI=$<TARGET_FILE:tilefish_cli>
         -P ${CMAKE_CURRENT_SOURCE_DIR}/flags.cmake)
add_test(NAME cli_mock_gpu COMMAND ${CMAKE_COMMAND} -DCLI=$<TARGET_FILE:tilefish_cli_mock>
         -P ${CMAKE_CURRENT_SOURCE_DIR}/mock_gpu.cmake)
add_test(NAME cli_products COMMAND ${CMAKE_COMMAND} -DCLI=$<TARGET_FILE:tilefish_cli_mock>
         -P ${CMAKE_CURRENT_SOURCE_DIR}/products.cmake)
add_test(NAME cli_tune COMMAND ${CMAKE_COMMAND} -DCLI=$<TARGET_FILE:tilefish_cli_tunable>
         -P ${CMAKE_CURRENT_SOURCE_DIR}/tune.cmake)
add_test(NAME cli_profile COMMAND ${CMAKE_COMMAND} -DCLI=$<TARGET_FILE:tilefish_cli_mock>
         -P ${CMAKE_CURRENT_SOURCE_DIR}/profile.cmake)
add_test(NAME cli_time_candidates COMMAND ${CMAKE_COMMAND} -DCLI=$<TARGET_FILE:time_candidates_mock>
         -P ${CMAKE_CURRENT_SOURCE_DIR}/time_candidates.cmake)

find_program(STRESS_PYTHON python3)
add_test(NAME cli_stress COMMAND ${CMAKE_COMMAND} -DCLI=${PROJECT_SOURCE_DIR}/tests/stress/run.sh
         -DMOCK=$<TARGET_FILE:tilefish_cli_mock> -DPYTHON=${STRESS_PYTHON}
         -P ${CMAKE_CURRENT_SOURCE_DIR}/stress.cmake)
set_tests_properties(cli_stress PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: no python3")

# Threads that spin while they wait make these several times slower on a busy machine.
set_tests_properties(cli_check_cpu cli_flags cli_mock_gpu cli_products cli_tune cli_profile
                     PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
