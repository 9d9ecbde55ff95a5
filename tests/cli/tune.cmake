# The search, the final and the file, on the variants of mock_tunable.c.
include(${CMAKE_CURRENT_LIST_DIR}/expect.cmake)

function(expect_file path pattern)
  file(READ ${path} text)
  if(NOT text MATCHES "${pattern}")
    message(SEND_ERROR "${path} does not match '${pattern}':\n${text}")
  endif()
endfunction()

unset(ENV{TILEFISH_TUNING})
file(REMOVE_RECURSE tuned)
file(MAKE_DIRECTORY tuned)
set(shape "attention --heads 1 --seq-q 4 --warm")
set(tune "tune ${shape} --seq-k 8 --budget 600")
set(best "toy_rich,splits=5,stages=3")
set(gpu "Mock \"H100\"")

# 8 of toy_plain and 64 of toy_rich. toy_slow is tried once, and dropped.
expect("${tune} --output tuned/a --json --candidates" 0)
expect_json(exhaustive search)
expect_json(73 tried)
expect_json(toy_plain,splits=1 default variant)
expect_json(100 default us)
expect_json(${best} best variant)
expect_json(50 best us)
expect_json(verified candidates 0 standing)
expect_file(tuned/a "^tilefish-tuning 1\n#[^\n]*\n${gpu} . attention keys=8 . ${best}  # 50.00 us[^\n]*\n$")

# With no time to search, the entry is kept. Once it no longer wins, it goes.
expect("${tune} --output tuned/a --budget 0" 0 "partial search: 2 tried" "best .*${best}")
expect_file(tuned/a "${best}")
expect_fault(flat "${tune} --output tuned/a" 0 "nothing beats the default")
expect_file(tuned/a "^tilefish-tuning 1\n#[^\n]*\n$")

expect_fault(vast "${tune} --dry-run --output tuned/none --budget 1 --json" 0)
expect_json(evolutionary search)
string(JSON us GET "${out}" best us)
if(NOT us LESS 86) # toy_rich takes 102 us with the planner's choices, and toy_plain 100
  message(SEND_ERROR "breeding reached only ${us} us")
endif()

expect_fault(wrong "${tune} --output tuned/b" 1 "toy_twist,splits=1 FAILED" "best .*${best}")
expect_file(tuned/b "${best}")
expect_fault(bound "${tune} --output tuned/c" 0 "best [^\n]*toy_twist,splits=1" "cannot select")
expect_file(tuned/c "${best}")

# Other lines stay as they are, an entry is replaced in place, and a link stays a link.
set(others "# mine\ntilefish-tuning 1\n\nOther GPU | attention keys=8 | x # kept\n")
set(longer "${gpu} | attention keys=88 | y")
file(WRITE tuned/d "${others}\t${gpu}|attention   keys=8|gone\n${longer}")
file(CREATE_LINK d tuned/link SYMBOLIC)
file(WRITE tuned/shapes "${shape} --seq-k 8\ntilefish tune ${shape} --seq-k 9\n")
set(ENV{TILEFISH_TUNING} tuned/link)
expect("tune --file tuned/shapes --budget 600" 0 "saved in tuned/link")
unset(ENV{TILEFISH_TUNING})
string(REPLACE "|" "." pattern "^${others}[^\n]*keys=8 | ${best} [^\n]*\n${longer}\n[^\n]*keys=9 ")
expect_file(tuned/d "${pattern}")

# So does a link to a file that is still to be made.
file(CREATE_LINK f tuned/ahead SYMBOLIC)
expect("${tune} --output tuned/ahead" 0)
expect_file(tuned/f "${best}")

# The file keeps its mode, and its owner, which is another user's where this test may arrange that.
execute_process(COMMAND chown 1:1 tuned/f ERROR_QUIET)
file(CHMOD tuned/f PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ)
execute_process(COMMAND stat -c "%u %g %a" tuned/f OUTPUT_VARIABLE before)
expect("${tune} --output tuned/f --budget 0" 0 "saved in")
execute_process(COMMAND stat -c "%u %g %a" tuned/f OUTPUT_VARIABLE after)
if(NOT after STREQUAL before OR NOT after MATCHES " 640\n")
  message(SEND_ERROR "owner, group and mode went from ${before} to ${after}")
endif()

file(WRITE tuned/e "tilefish-tuning 1\n\nhalf a line")
expect("${tune} --output tuned/e" 2 "tuned/e:3: the problem is missing")
expect_file(tuned/e "half a line$")
expect("${tune} --output tuned/no/such" 2 "cannot write the tuning file tuned/no/such")
expect("${tune} --output tuned" 2 "not a regular file")
expect("tune quantize" 2 "no variants to tune")
expect("tune" 2 "operator or --file")

file(GLOB left RELATIVE ${CMAKE_CURRENT_BINARY_DIR}/tuned tuned/*)
if(NOT left STREQUAL "a;ahead;b;c;d;e;f;link;shapes")
  message(SEND_ERROR "the folder holds ${left}")
endif()
