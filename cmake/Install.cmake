# The library, its header, a CMake package and a pkg-config file. None names the prefix, so
# `cmake --install --prefix` works and the tree can be moved.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tilefish)
install(TARGETS tilefish EXPORT tilefish INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/tilefish.h TYPE INCLUDE)

install(EXPORT tilefish NAMESPACE tilefish:: FILE tilefishConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(tilefishConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilefishConfigVersion.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tilefish.pc.in tilefish.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tilefish.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
