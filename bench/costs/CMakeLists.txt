# The timer and the model both use the command's code, without its main().
set(cli "$<FILTER:$<TARGET_OBJECTS:tilefish_cli_objects>,EXCLUDE,/main\\.c\\.o$>")

add_executable(time_candidates time_candidates.c ${cli})
target_include_directories(time_candidates PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(time_candidates PRIVATE tilefish OpenMP::OpenMP_C Threads::Threads m
                      ${CMAKE_DL_LIBS})
set_target_properties(time_candidates PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} BUILD_RPATH_USE_ORIGIN ON)

# model.py builds this in a folder of its own, with TLF_FITTING on and no kernels.
add_library(cost_model MODULE model.c ${cli})
target_include_directories(cost_model PRIVATE ${PROJECT_SOURCE_DIR}/cli ${PROJECT_SOURCE_DIR}/tests/c)
target_link_libraries(cost_model PRIVATE tilefish_objects)
target_link_options(cost_model PRIVATE LINKER:-Bsymbolic,--wrap=tlf_pick,--wrap=tlf_offer)
foreach(call gpu allocate enter prepare launch upload synchronize)
  target_link_options(cost_model PRIVATE LINKER:--wrap=tlf_cuda_${call})
endforeach()
if(TLF_FITTING)
  target_compile_definitions(tilefish_objects PUBLIC TLF_FITTING)
  # The command's objects depend on the library, which is never run here and lacks model.c.
  set_target_properties(tilefish PROPERTIES LINK_OPTIONS "")
  # model.py finds each operator's variants by their name.
  set_target_properties(tilefish_objects PROPERTIES C_VISIBILITY_PRESET default)
endif()
