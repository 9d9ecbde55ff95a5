# A project of its own, which builds the C examples against an installed Tilefish:
#     cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.22)
project(tilefish_examples LANGUAGES C)

find_package(tilefish 0.2 REQUIRED)

file(GLOB sources *.c)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE tilefish::tilefish m ${CMAKE_DL_LIBS})
endforeach()
