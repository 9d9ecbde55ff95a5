# The command reaches the library only through its public header and shared object.
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.c)
add_library(tilefish_cli_objects OBJECT ${cli_sources})
target_include_directories(tilefish_cli_objects PUBLIC .)
target_link_libraries(tilefish_cli_objects PUBLIC tilefish OpenMP::OpenMP_C Threads::Threads m
                      ${CMAKE_DL_LIBS})

# The quantiser's reference must round after every step; the CPU's peak needs fused ones.
target_compile_options(tilefish_cli_objects PRIVATE -ffp-contract=off)
set_source_files_properties(roofline.c PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

add_executable(tilefish_cli)
target_link_libraries(tilefish_cli PRIVATE tilefish_cli_objects)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(tilefish_cli PROPERTIES
  OUTPUT_NAME tilefish
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN;$ORIGIN/${bin_to_lib}")
if(NOT SKBUILD)
  install(TARGETS tilefish_cli)
endif()

if(TILEFISH_TESTS)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/cli ${PROJECT_BINARY_DIR}/tests/cli)
endif()
