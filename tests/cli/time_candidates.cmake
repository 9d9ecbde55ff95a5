# The timer of bench/costs, on the variants of mock_tunable.c.
include(${CMAKE_CURRENT_LIST_DIR}/expect.cmake)

expect("soon" 2 "usage: time_candidates")

file(WRITE candidates.txt
     "attention --heads 1 --seq-q 4 --seq-k 8;toy_rich,splits=5,stages=3;unknown;toy_plain,splits=2\n")
execute_process(COMMAND ${CLI} 600 INPUT_FILE candidates.txt OUTPUT_VARIABLE out ERROR_VARIABLE err
                COMMAND_ERROR_IS_FATAL ANY)
expect_json(132 sms)
expect_json(50 us toy_rich,splits=5,stages=3)
expect_json(101 us toy_plain,splits=2)
if(out MATCHES "unknown" OR NOT err MATCHES "left out unknown")
  message(SEND_ERROR "a refused variant is not left out by name:\n${out}${err}")
endif()
