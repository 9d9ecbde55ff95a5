# The libFuzzer targets. This is a project of its own, since it needs Clang; run.sh builds it.
cmake_minimum_required(VERSION 3.22)
project(tilefish_fuzz LANGUAGES C)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(support ${root}/tests/c/support)
set(TILEFISH_CUDA OFF CACHE BOOL "" FORCE)
add_compile_options(-g -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)
add_subdirectory(${root} library EXCLUDE_FROM_ALL)
include_directories(${root}/include ${root}/src ${root}/tests/c)

add_executable(fuzz_tuning_file tuning_file.c ${root}/src/core/tuning_file.c
                                ${root}/src/core/status.c)

# As in the planning tests, a recorder of launches stands in for src/cuda.
find_package(OpenMP REQUIRED COMPONENTS C)
set(objects $<TARGET_OBJECTS:tilefish_objects>)
add_library(planning OBJECT input.c planning.c tensors.c ${root}/tests/c/plan/recorder.c
            ${support}/arena.c ${support}/calls.c ${support}/layers.c ${support}/matrices.c
            ${support}/problems.c)
foreach(name attention_planner bsr_planner gemm_planner layer_steps)
  add_executable(fuzz_${name} ${name}.c
                 "$<FILTER:${objects},EXCLUDE,tilefish_objects.dir/(\\./)?src/cuda/>")
  target_link_libraries(fuzz_${name} PRIVATE planning OpenMP::OpenMP_C m)
  add_dependencies(fuzz_${name} tilefish_objects)
endforeach()

foreach(name layouts fp8_cache)
  add_executable(fuzz_${name} ${name}.c input.c tensors.c)
  target_link_libraries(fuzz_${name} PRIVATE tilefish_objects)
endforeach()
