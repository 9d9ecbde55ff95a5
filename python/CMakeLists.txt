# Leaves an importable package in <build>/python/tilefish. It holds real copies and finds the
# library through $ORIGIN, so it can move to another machine and any Python from 3.10 on.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(*u.find_spec('tvm_ffi').submodule_search_locations)"
  OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(TILEFISH_DLPACK_INCLUDE dlpack/dlpack.h PATHS "${tvm_ffi}/include" NO_DEFAULT_PATH)
if(NOT TILEFISH_DLPACK_INCLUDE)
  message(FATAL_ERROR "The extension needs dlpack/dlpack.h 1.3 or later. Set "
                      "TILEFISH_DLPACK_INCLUDE, or run: ${Python_EXECUTABLE} -m pip install "
                      "apache-tvm-ffi")
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/tilefish)

file(GLOB native_sources CONFIGURE_DEPENDS native/*.c)
add_library(tilefish_native MODULE ${native_sources})
target_compile_definitions(tilefish_native PRIVATE Py_LIMITED_API=0x030A0000)
target_include_directories(tilefish_native SYSTEM PRIVATE ${TILEFISH_DLPACK_INCLUDE})
target_link_libraries(tilefish_native PRIVATE tilefish Python::Module)
set_target_properties(tilefish_native PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package}
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     tilefish/*.py tilefish/*.pyi tilefish/py.typed)
set(copies)
foreach(module ${modules})
  list(APPEND copies COMMAND ${CMAKE_COMMAND} -E copy_if_different
       ${CMAKE_CURRENT_SOURCE_DIR}/${module} ${module})
endforeach()
add_custom_target(tilefish_python ALL ${copies}
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:tilefish>
          ${package}/$<TARGET_SONAME_FILE_NAME:tilefish>
  VERBATIM)
add_dependencies(tilefish_python tilefish_native)

# scikit-build-core adds the Python sources itself. A wheel cannot hold symbolic links, so the
# library goes in once, under the name that the loader asks for.
if(SKBUILD)
  install(TARGETS tilefish_native tilefish_cli DESTINATION tilefish COMPONENT python)
  install(PROGRAMS ${package}/$<TARGET_SONAME_FILE_NAME:tilefish> DESTINATION tilefish
          COMPONENT python)
  install(FILES _tilefish_command.py DESTINATION . COMPONENT python)
endif()
