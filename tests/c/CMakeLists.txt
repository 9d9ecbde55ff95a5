# The kinds of test program, by what stands under the operators:
#   unit/      the library's objects as they are, on the CPU
#   plan/      the same, with src/cuda replaced by a recorder of launches
#   released/  as plan/, for what programs written against a release ask of a GPU. Its
#              program.c has that release's header, and the shared library
#   driver/    the same, with libcuda.so.1 replaced by fake/

function(skipped_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped:")
endfunction()

add_test(NAME kernel_gate
         COMMAND ${CMAKE_COMMAND} -DGATE=${PROJECT_SOURCE_DIR}/cmake/CompileKernels.cmake
                 -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/kernel_gate.cmake)

if(TILEFISH_HAS_CUDA)
  add_test(NAME cli_check_cuda COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/check_gpu.sh
                                       $<TARGET_FILE:tilefish_cli>)
  set_tests_properties(cli_check_cuda PROPERTIES SKIP_RETURN_CODE 77)
else()
  skipped_test(cli_check_cuda "this build has no GPU kernels")
endif()

add_executable(released_program released/program.c)
target_link_libraries(released_program PRIVATE tilefish m)
add_test(NAME released_program COMMAND released_program)

add_subdirectory(../model ${PROJECT_BINARY_DIR}/tests/model)

find_library(CMOCKA_LIBRARY cmocka)
find_path(CMOCKA_INCLUDE cmocka.h)
if(NOT CMOCKA_LIBRARY OR NOT CMOCKA_INCLUDE)
  message(WARNING "cmocka was not found, so the unit tests are skipped")
  skipped_test(unit_tests_need_cmocka "cmocka was not found")
  return()
endif()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_include_directories(test_support SYSTEM PUBLIC ${CMOCKA_INCLUDE})
target_link_libraries(test_support PUBLIC ${CMOCKA_LIBRARY} OpenMP::OpenMP_C Threads::Threads m
                      ${CMAKE_DL_LIBS})
target_include_directories(test_support PUBLIC
                           $<TARGET_PROPERTY:tilefish_objects,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_options(test_support INTERFACE
  LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc,--wrap=free)

# Makes the test <folder>_<name> of each <folder>/test_<name>.c, and lists them in `tests`.
function(add_tests folder)
  file(GLOB files CONFIGURE_DEPENDS ${folder}/test_*.c)
  set(tests)
  foreach(file ${files})
    string(REGEX REPLACE ".*/test_(.*)\\.c$" "${folder}_\\1" name ${file})
    add_executable(${name} ${file} ${ARGN})
    target_link_libraries(${name} PRIVATE test_support)
    add_test(NAME ${name} COMMAND ${name})
    list(APPEND tests ${name})
  endforeach()
  set(tests ${tests} PARENT_SCOPE)
endfunction()

set(objects $<TARGET_OBJECTS:tilefish_objects>)
add_tests(unit ${objects})
set(recorded plan/recorder.c "$<FILTER:${objects},EXCLUDE,tilefish_objects.dir/(\\./)?src/cuda/>")
add_tests(plan ${recorded})
add_tests(released ${recorded})
target_compile_definitions(plan_picks PRIVATE PICKS_FILE="${CMAKE_CURRENT_SOURCE_DIR}/plan/picks.txt")
target_compile_definitions(released_queries PRIVATE
                           ANSWERS_FILE="${CMAKE_CURRENT_SOURCE_DIR}/released/0.1/queries.tuning")
target_link_options(plan_reach PRIVATE LINKER:--wrap=tlf_offer)

if(NOT TILEFISH_HAS_CUDA)
  skipped_test(driver_tests_need_nvcc "the fake driver needs cuda.h and the kernels")
  return()
endif()

file(GLOB fake_sources CONFIGURE_DEPENDS fake/*.c)
add_library(fake_cuda SHARED ${fake_sources})
target_include_directories(fake_cuda SYSTEM PUBLIC ${TILEFISH_CUDA_INCLUDE})
target_link_libraries(fake_cuda PRIVATE Threads::Threads)
set_target_properties(fake_cuda PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/fake)

add_tests(driver driver/harness.c ${objects})
foreach(test ${tests})
  target_link_libraries(${test} PRIVATE fake_cuda)
  set_tests_properties(${test} PROPERTIES ENVIRONMENT_MODIFICATION
                       LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}/fake)
endforeach()

# An empty file hides any real driver, and makes dlopen fail.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/broken/libcuda.so.1 "")
add_test(NAME driver_absent COMMAND tilefish_cli check --device cuda)
set_tests_properties(driver_absent PROPERTIES
  PASS_REGULAR_EXPRESSION "no NVIDIA driver was found"
  ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}/broken)
