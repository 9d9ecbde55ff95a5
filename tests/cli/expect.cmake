# Runs ${CLI} and checks its exit code, and that its output or errors match each further pattern.
# Leaves its standard output in `out`.
function(expect arguments code)
  string(REPLACE ";" "@" arguments "${arguments}")
  separate_arguments(words UNIX_COMMAND "${arguments}")
  list(TRANSFORM words REPLACE "@" "\\\\;")
  execute_process(COMMAND ${CLI} ${words} RESULT_VARIABLE got OUTPUT_VARIABLE out ERROR_VARIABLE err)
  if(NOT got STREQUAL code)
    message(SEND_ERROR "tilefish ${arguments}: exit code ${got}, expected ${code}\n${out}${err}")
  endif()
  foreach(pattern IN LISTS ARGN)
    if(NOT "${out}${err}" MATCHES "${pattern}")
      message(SEND_ERROR "tilefish ${arguments}: nothing matches '${pattern}' in\n${out}${err}")
    endif()
  endforeach()
  set(out "${out}" PARENT_SCOPE)
endfunction()

# Checks the value at a path in the JSON that the last command printed.
function(expect_json want)
  string(JSON got GET "${out}" ${ARGN})
  if(NOT got STREQUAL want)
    message(SEND_ERROR "JSON ${ARGN} is '${got}', expected '${want}' in\n${out}")
  endif()
endfunction()

# The same with MOCK_FAULT set.
function(expect_fault fault arguments code)
  set(ENV{MOCK_FAULT} ${fault})
  expect("${arguments}" ${code} ${ARGN})
  unset(ENV{MOCK_FAULT})
  set(out "${out}" PARENT_SCOPE)
endfunction()
