# GEMMs and layers of experts over the pretend GPU, which rounds as a real one may.
include(${CMAKE_CURRENT_LIST_DIR}/expect.cmake)

# A variant that has the choice gets ten widths in both types and two in NVFP4, beside the edge cases.
set(few "--cases 1 --large 0 --timeout 600")
expect("check gemm --variant auto;cpu_generic ${few} --json" 0)
string(JSON edges GET "${out}" results 0 edge_cases)
math(EXPR edges "${edges} + 22")
expect_json(${edges} results 1 edge_cases)
expect_fault(one-width "check gemm --variant cpu_generic ${few}" 1 "--variant cpu_generic,tokens=224")
expect_fault(no-widths "check gemm --variant cpu_generic ${few}" 1 "refused a choice"
             "--m 507 .*,tokens=256")
expect("check moe --variant auto;cpu_generic --cases 4 --large 0 --timeout 600" 0
       "moe +cpu_generic +1 +0 +0")

# FP8 is held to the rounded operands, and only when the query reports it.
foreach(case "gemm --m 4 --n 64 --k 1024" "moe --tokens 4 --hidden 256 --inner 64 --experts 4")
  foreach(format nvfp4 mxfp4)
    set(fp8 "${case} --format ${format} --prepacked 2 --precision fp8 --variant auto")
    expect("check ${fp8}" 0)
    expect_fault(secret-fp8 "check ${fp8}" 1 "are wrong")
    if(case MATCHES "^gemm")
      expect_fault(unrounded "check ${fp8}" 1 "are wrong")
    else() # either of a layer's products may stay exact
      expect_fault(weights-last "check ${fp8} --weights-first" 1 "are wrong")
    endif()
  endforeach()
  expect("bench ${fp8} --warm --samples 2 --warmups 1 --json" 0)
  expect_json(fp8 precision)
  expect_json(ON verified)
endforeach()

# A gate of 1e-22 squares to a subnormal, which an up projection of 1e8 lifts into bf16's range.
set(wide "--m 13 --n 512 --k 64 --dtype bf16 --out-dtype bf16 --format mxfp4 --prepacked 2 --data wide")
expect("check gemm ${wide} --gated --activation relu2 --precision fp8 --out-pad 1 --seed 470932" 0)

# The tolerances notice 16 terms in thousands, in the coarser type.
set(deep "check gemm --m 4 --n 64 --k 7168 --dtype bf16 --prepacked 2 --variant auto")
foreach(flags "--format mxfp4" "--format int4 --zeros" "--precision fp8")
  expect("${deep} ${flags}" 0)
  expect_fault(drop-slice "${deep} ${flags}" 1 "are wrong")
endforeach()

set(released "check gemm --m 4 --n 64 --k 256 --layout prepacked --variant auto")
expect_fault(frugal "${released}" 1 "are wrong" "without a workspace" "repeat with: tilefish check")
expect_fault(needy "${released}" 1 "invalid argument" "without a workspace")
expect_fault(needy "${released} --shift 1" 1 "naming 'exec.workspace'")

set(layer "check moe --tokens 9 --hidden 64 --inner 32 --experts 4 --dtype bf16 --variant auto")
expect_fault(whole-layer "${layer} --first-expert 4" 1 "are wrong")
expect_fault(weights-last "${layer} --weights-first" 1 "are wrong")
expect_fault(drop-slot "${layer} --routing zipf --bad-ids --id-dtype i64" 1 "are wrong")

# The command that a failure prints fails in the same way.
string(REGEX MATCH "    out: [^\n]*" finding "${out}")
string(REGEX REPLACE ".*repeat with: tilefish ([^\n]*).*" "\\1" again "${out}")
expect_fault(drop-slot "${again}" 1 "${finding}")
