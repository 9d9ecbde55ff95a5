# `profile` over the mock GPU and a mock ncu, from a path that a shell would split.
include(${CMAKE_CURRENT_LIST_DIR}/expect.cmake)

file(COPY ${CMAKE_CURRENT_LIST_DIR}/mock_ncu.sh DESTINATION "a $folder")
set(case "attention --heads 1 --seq-q 4 --seq-k 8 --warm --samples 2 --warmups 1")
set(profile "profile ${case} --ncu 'a $folder/mock_ncu.sh'")

expect("${profile} --json" 0)
expect_json("stage(\"a\", b)" kernels 0 name)
expect_json(2.5 kernels 0 duration_us)
expect_json("" kernels 0 l2_hit_pct)
expect_json(DRAM kernels 0 limit)
expect_json("tensor pipe" kernels 1 limit)
expect_json(12 kernels 1 registers)
expect_json(latency kernels 2 limit)
expect_json(OFF agree)

expect("${profile} --variant auto;cpu_generic" 0 "A3 +B1" "L2 hit rate, % +n/a +12.0" "DISAGREE"
       "limit: tensor pipe, at 84%" "fills 25% of one wave" "B: cpu_generic" "B takes")
expect("${profile} --variant auto;auto;auto" 2 "two to compare")

expect("profile ${case} --ncu no-such-ncu" 3 "cannot find no-such-ncu. Install Nsight Compute")
expect_fault(denied "${profile}" 3 "NVreg_RestrictProfilingToAdminUsers=0")
expect_fault(garbage "${profile}" 3 "no profile from .*no duration")
expect_fault(empty "${profile}" 3 "no table of metrics" "No kernels were profiled")
expect_fault(killed "${profile}" 3 "exit code 137")
expect_fault(scaled "${profile}" 3 "no duration in nanoseconds")
expect_fault(drop-key "${profile}" 1 "FAILED" "are wrong")
