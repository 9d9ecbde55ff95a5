# The stress script over the pretend GPU: what it counts, and that no kind of failure passes.
include(${CMAKE_CURRENT_LIST_DIR}/expect.cmake)
if(NOT PYTHON)
  message("skipped: no python3")
  return()
endif()

set(ENV{PYTHON} ${PYTHON})
set(folder ${CMAKE_CURRENT_BINARY_DIR}/stress)
file(REMOVE_RECURSE ${folder})
set(flags "--commit abc --tilefish '${MOCK}' --results '${folder}' --logs '${folder}' --cases 4")
string(APPEND flags " --seconds 600 --sanitizer '${CMAKE_CURRENT_LIST_DIR}/mock_sanitizer.sh'")

expect("random memcheck ${flags}" 0 "random +passed .* attention cases" "passed .* 0 reports")
expect_fault(race "racecheck ${flags}" 1 "racecheck +failed .* 10 reports")
expect_fault(detached "initcheck ${flags}" 1 "no summary")
expect_fault(hang "synccheck ${flags} --seconds 1" 1 "incomplete" "ran out of time")

# A run renews its own parts and keeps the rest.
file(READ ${folder}/mock-h100-stress.json out)
expect_json(passed parts memcheck result)
expect_json(failed parts racecheck result)
expect_json(2025.3.1.0 parts racecheck sanitizer)
expect_json(abc parts random commit)

expect_fault(driver "random ${flags}" 1 "random +failed")
expect("memcheck ${flags} --sanitizer no-such-program" 0 "memcheck +skipped")
