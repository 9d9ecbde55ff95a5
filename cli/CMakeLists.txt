# The command reaches the library only through its public header and shared object.
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.c)
add_executable(tilefish_cli ${cli_sources})
target_include_directories(tilefish_cli PRIVATE .)
target_link_libraries(tilefish_cli PRIVATE tilefish OpenMP::OpenMP_C Threads::Threads m
                      ${CMAKE_DL_LIBS})

# The quantiser's reference must round after every step; the CPU's peak needs fused ones.
target_compile_options(tilefish_cli PRIVATE -ffp-contract=off)
set_source_files_properties(roofline.c PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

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
  add_test(NAME cli_check_cpu COMMAND tilefish_cli check --device cpu)
endif()
