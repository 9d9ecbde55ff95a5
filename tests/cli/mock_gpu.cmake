# The command's GPU path, and that each kind of fault is caught.
include(${CMAKE_CURRENT_LIST_DIR}/expect.cmake)

# The pretend GPU is the CPU, which a sanitizer and a busy machine slow past the usual timeout.
foreach(operator gemm moe bsr merge quantize dequantize repack norm append)
  expect("check ${operator} --variant auto --cases 2 --large 0 --timeout 600" 0 "cuda:0" "Passed")
endforeach()
# Attention's edge cases are slow, and cli_check_cpu has them.
expect("check attention --variant auto --cases 60 --large 0 --no-edges --timeout 600" 0 "Passed")
expect("check nvfp4 --variant cpu_generic --cases 6 --large 0 --no-edges --json" 0)
expect_json("Mock \"H100\"" device_name)
expect_json(6 results 0 random_cases)

expect("check bsr --variant auto --cases 1 --large 0 --no-edges --json" 0)
expect_json(1 cases)
expect("check --tiny --variant auto" 0 "Passed")
expect_fault(drop-key "check attention --tiny --variant auto" 1 "are wrong")
expect_fault(picky "check bsr --tiny --variant cpu_generic" 1 "accepted none")

set(quick "--samples 2 --warmups 1 --timeout 600")
expect("bench nvfp4 --m 1 --n 4096 --k 8192 --gated --layout prepacked ${quick} --json" 0)
expect_json(5 sets)
expect_json(memory limit)
expect_json(ON verified)
expect("bench bsr --m 512 --k 512 --n 64 --warm --idle-ms 1 --variant all ${quick}" 0
       "1070|1071 TFLOP/s" "cpu_generic .* ok\n.*auto: .* ok\n")

expect("tune nvfp4 --m 1 --n 16 --k 16 --warm --dry-run" 2 "takes no tuning entry")

set(small "attention --heads 1 --seq-q 8 --seq-k 40 --variant auto")
set(repeat "repeat with: tilefish check attention .*--seq-k 40 ")
expect_fault(skip-row "check ${small}" 1 "128 bytes were never written, the first at out.0, 7, 0, 0")
expect_fault(between-rows "check ${small} --layout padded" 1 "outside the result" "${repeat}")
expect_fault(unstable "check ${small}" 1 "1 bytes differ between two runs")
expect_fault(workspace "check ${small}" 1 "workspace: 0 bytes before it and 1 after")
expect_fault(hang "check ${small} --timeout 0.5" 3 "no progress" "${repeat}")
expect_fault(picky "check attention --variant cpu_generic" 1 "accepted none")
# A Hopper GPU that is kept to the portable kernels may refuse an e4m3 q.
expect_fault(portable "check attention --variant auto --cases 1 --large 0 --timeout 600" 0)
expect_fault(no-splits "check attention --variant cpu_generic" 1 "refused a choice" ",splits=")
expect_fault(no-splits "check attention --tiny --variant cpu_generic" 1 "refused a choice")
set(destroy "check bsr --m 64 --k 64 --n 8 --block 16 --destroy --variant auto")
expect("${destroy}" 0)
expect_fault(no-wait "${destroy}" 1 "freed before its last launch" "repeat with: .*--destroy")
expect_fault(driver "check ${small} --json" 3 "ILLEGAL_ADDRESS" "${repeat}")
expect_json(OFF passed)

# The tolerances are tight enough for one term in thousands, in the coarser type.
set(coarse "--dtype bf16 --variant auto")
expect_fault(drop-slice "check nvfp4 --m 4 --n 64 --k 7168 ${coarse}" 1 "are wrong")
expect_fault(drop-slice "check bsr --m 16 --n 16 --k 8192 --block 16 --sparsity 0 ${coarse}" 1
             "are wrong")
expect_fault(drop-slice "bench nvfp4 --m 4 --n 64 --k 7168 --warm ${quick}" 1 "FAILED")
set(capped "check attention --heads 2 --seq-q 32 --seq-k 300 --softcap 50 --scale 4 --lse ${coarse}")
expect("${capped}" 0)
expect_fault(coarse-tanh "${capped}" 1 "are wrong")
expect_fault(drop-key "check attention --heads 2 --seq-q 32 --seq-k 4096 ${coarse}" 1 "are wrong")

# The command that a failure prints fails in the same way.
string(REGEX MATCH "    out: [^\n]*" finding "${out}")
string(REGEX REPLACE ".*repeat with: tilefish ([^\n]*).*" "\\1" again "${out}")
expect_fault(drop-key "${again}" 1 "${finding}")

# FP8's wider tolerance still notices a wrong scale, and one key among a thousand.
set(fp8 "check attention --heads 4 --seq-q 32 --seq-k 1000 --dim 128 --dtype e4m3 --variant auto")
expect("${fp8} --scales kv-heads --v-factor 0.97" 0)
expect_fault(first-scale "${fp8} --scales kv-heads" 1 "are wrong")
expect_fault(no-v-factor "${fp8} --v-factor 0.97" 1 "are wrong")
expect_fault(drop-key "${fp8}" 1 "are wrong")
