# Help, refusals, JSON and --file, on the CPU.
include(${CMAKE_CURRENT_LIST_DIR}/expect.cmake)

expect("--help" 0 "info" "check" "bench" "tune" "profile" "demo")
expect("--version" 0 "^tilefish [0-9]+\\.[0-9]+\\.[0-9]+")
foreach(command info check bench tune profile demo)
  expect("${command} --help" 0 "usage: tilefish ${command}" "--json")
endforeach()
expect("bench attention --help" 0 "--kv-heads N" "f16.bf16" "--samples")

expect("" 2 "usage")
expect("frob" 2 "unknown command 'frob'")
expect("check conv" 2 "unknown operator 'conv'.*attention")
expect("check --heads 2" 2 "unknown argument '--heads'")
expect("check --device tpu" 2 "--device is 'tpu'")
expect("check --device cuda:999" 3 "cannot use cuda:999")
expect("check --device cpu --variant nope" 2 "--variant is 'nope'")
expect("check attention --device cpu --dim 12" 2 "multiple of 8")
expect("bench" 2 "operator or --file")
expect("bench attention --heads" 2 "--heads needs a value")
expect("bench attention --heads 2x" 2 "--heads is '2x'")
expect("check attention --device cpu --scales one" 2 "need --kv-dtype e4m3")
expect("bench append --device cpu --scales one" 2 "--scales needs --fp8")
expect("check append --device cpu --rotary-start 16" 2 "--rotary-start needs --rotary")
expect("check append --device cpu --norm q --heads 0" 2 "--norm q needs --heads")
expect("check attention --device cpu --density 0.1" 2 "--density needs --key-block")
expect("check moe --device cpu --activation gelu --slope 1" 2 "--slope needs --activation clamped")
expect("check attention --device cpu --dim 576" 2 "v must be the first columns of k")
expect("bench attention --dtype f64" 2 "--dtype is 'f64'")
expect("bench bsr --sparsity 1.5" 2 "from 0 to 1")
expect("bench attention --device cpu --heads 3 --kv-heads 2" 2 "invalid argument")
expect("bench attention --device cpu --variant nope" 2 "nope")
expect("bench attention --device cpu --layout packed --page 16" 2 "--layout packed")
expect("bench nvfp4 --device cpu --k 232" 2 "multiple of 16")
expect("bench nvfp4 --device cpu --group-rows 1,,2" 2 "--group-rows")
expect("bench gemm --device cpu --format mxfp4 --k 48" 2 "multiple of 32")
expect("bench gemm --device cpu --zeros" 2 "need --format int4")
expect("bench gemm --device cpu --format int4 --block 48" 2 "--block must be")
expect("bench gemm --device cpu --format mxfp4 --layout blocked" 2 "only nvfp4")
expect("bench gemm --device cpu --format int4 --dtype nvfp4" 2 "needs --format nvfp4")
expect("bench gemm --device cpu --bias2 f32" 2 "bias2")
expect("bench gemm --device cpu --a-scale" 2 "a_scale")
expect("bench gemm --device cpu --activate --activation clamped" 2 "invalid argument")
expect("bench moe --device cpu --experts 1025 --hidden 16 --inner 16" 2 "1024")
expect("bench moe --device cpu --experts 4 --total-experts 3" 2 "total_experts")
expect("tune attention --device cpu" 3 "needs a GPU")
expect("profile attention --device cpu" 3 "needs a GPU")
expect("bench --file no-such-file" 2 "cannot read --file no-such-file")

expect("info --json" 0)
expect_json(cpu devices 0 device)
expect_json(attention variants 0 operator)

expect("check bsr --device cpu --variant cpu_generic --cases 3 --large 0 --json" 0)
expect_json(ON passed)
expect_json(3 results 0 random_cases)

# A causal 8 x 8 has 36 visible pairs, each 4 * dim operations.
set(quick "--device cpu --warm --samples 3 --warmups 1")
expect("bench attention --heads=2 --seq-q 8 --seq-k 8 --causal 1 ${quick} --json" 0)
expect_json(18432 flops)
expect_json(ON verified)
expect_json(1 case causal)
expect_json(3 samples)
expect("bench bsr --m 64 --k 64 --n 8 --block 16 --sparsity 0.75 ${quick} --json" 0)
expect_json(16384 flops)
expect("bench nvfp4 --m 2 --n 32 --k 64 --variant cpu_generic;auto ${quick}" 0
       "\n  cpu_generic .* ok\n  auto: .* ok\n")
expect("bench nvfp4 --group-rows 3,0,4 --m 9 --n 32 --k 64 ${quick} --json" 0 "nvfp4 --m 7 --n 32")
expect_json(7 case m)
expect_json(3 case groups)
expect("bench gemm --m 2 --n 32 --k 64 --format int4 --block 32 --zeros --gated ${quick} --json" 0)
expect_json(nvfp4 operator)
expect_json(exact precision)
expect_json(2816 bytes) # 2 * 32 rows of 32 + 2 * 3 bytes, and 256 and 128 for a and out
expect("bench gemm --m 2 --n 32 --k 64 --gated --activation clamped --limit inf ${quick} --json" 0
       "limit.: null")
# Each of 3 * 2 slots takes three products of 2 * 64 * 32 operations, unless another shard has it.
set(layer "bench moe --tokens 3 --top-k 2 --hidden 64 --inner 32 --experts 4 ${quick} --json")
expect("${layer}" 0)
expect_json(73728 flops)
expect_json(ON verified)
expect("${layer} --first-expert 999999" 0)
expect_json(0 flops)

file(WRITE cli_checks.txt "repack --rows 3 --k 32\ncheck moe --frob\ngemm --m 1 --n 8 --k 16\n")
expect("check --file cli_checks.txt --device cpu --variant auto" 2
       "repack .* 1 cases.*gemm .* 1 cases" "cli_checks.txt:2 failed")

file(WRITE cli_cases.txt "# comment\r\ntilefish bench quantize --rows 8 --k 32\r\n\nbsr --frob\n"
     "merge --seq-q '3'")
expect("bench --file cli_cases.txt ${quick}" 2 "quantize --rows 8.* ok\n.*merge .*--seq-q 3.* ok\n"
       "cli_cases.txt:4 failed")
file(WRITE cli_cases.txt "# comment\rquantize --rows 8 --k 32\r\rbsr --frob\r")
expect("bench --file cli_cases.txt ${quick}" 2 "quantize --rows 8.* ok\n" "cli_cases.txt:4 failed")
file(WRITE cli_cases.txt "# only a comment\n\ntilefish bench\n")
expect("bench --file cli_cases.txt ${quick}" 2 "holds no case")
execute_process(COMMAND printf "b\\000s\\000r\\000" OUTPUT_FILE cli_cases.txt)
expect("bench --file cli_cases.txt ${quick}" 2 "cli_cases.txt:1 .*UTF-16")
file(WRITE cli_cases.txt "merge --seq-q '3\nmerge --seq-q 2 # it's a comment\n")
expect("bench --file cli_cases.txt ${quick}" 2 "has a ' with no closing one" "--seq-q 2.* ok\n"
       "cli_cases.txt:1 failed\n$")

execute_process(COMMAND ${CLI} info --json OUTPUT_FILE /dev/full RESULT_VARIABLE code
                ERROR_VARIABLE errors)
if(NOT code EQUAL 2 OR NOT errors MATCHES "cannot write to standard output")
  message(SEND_ERROR "on a full disk: exit code ${code}, expected 2\n${errors}")
endif()

expect("check attention --device cpu --variant sm80_d64_q64_k64_general --tiny" 1
       "accepted none.*another back end")

# A GEMM variant of release 0.1 is known by name, though `info` no longer lists it.
expect("check nvfp4 --device cpu --m 1 --n 8 --k 16 --variant sm90_t144_r192_prepacked" 1
       "another back end")
expect("check nvfp4 --device cpu --variant sm90_t145_r192_prepacked" 2 "--variant is 'sm90_t145")

# The flags of release 0.1, with their words. Help is printed from the lists that the parser reads.
function(expect_flags command)
  expect("${command} --help" 0)
  foreach(item IN LISTS ARGN)
    string(REGEX MATCHALL "[^=,]+" words ${item})
    list(POP_FRONT words flag)
    string(REGEX MATCH "\n  --${flag} [^\n]*\n(   +.([^\n]*).\n)?" found "${out}")
    string(REPLACE "|" ";" known "${CMAKE_MATCH_2}")
    list(REMOVE_ITEM words ${known} "")
    if(NOT found OR words)
      message(SEND_ERROR "tilefish ${command} has lost --${flag} ${words}")
    endif()
  endforeach()
endfunction()

expect_flags("info" json)
expect_flags("demo" json device timeout)
expect_flags("check" json device timeout variant seed cases large no-edges tiny huge verbose)
expect_flags("bench" json device timeout variant seed samples warmups idle-ms warm file)
expect_flags("tune" json device timeout seed output budget candidates dry-run warm file)
expect_flags("profile" json device timeout variant seed ncu target samples warmups idle-ms warm
  file)
expect_flags("bench attention" batch heads seq-q seq-k dim kv-heads dtype=f16,bf16 causal top-left
  window-left window-right scale softcap sinks=none,same,f32 mask=none,same,f32,bool mask-broadcast
  mask-layout=dense,padded,transposed,expanded lse varlen=none,q,k,both max-seqlen=exact,zero,cut
  page kv-lengths=none,full,random ragged bad-indices nan-neighbour
  layout=dense,heads-first,padded,mixed,packed,far repeat=none,q,kv-batch,kv-heads
  data=normal,outliers,large,negative,rising)
expect_flags("bench merge" parts batch seq-q heads dim dtype=f16,bf16 lse strided lse-mean empty)
expect_flags("bench nvfp4" m n k dtype=f16,bf16,nvfp4 out-dtype=same,f16,bf16,f32 gated
  activation=silu,gelu layout=plain,blocked,prepacked mixed-layouts a-layout=plain,blocked,prepacked
  bias=none,f16,bf16,f32 bias-each batch shared=none,a,b groups ends=equal,random,short,bad
  group-rows global=none,host,device,each,both global-a global-b global-b2
  data=model,gpumode,wide,exact pad shift out-pad out-shift)
expect_flags("bench quantize" rows k batch pad shift out-pad out-shift dtype=f16,bf16,f32
  global=none,host,device,each,both global-value out-layout=plain,blocked find
  data=normal,wide,ties,special,tiny,zeros)
expect_flags("bench dequantize" rows k batch pad shift out-pad out-shift dtype=f16,bf16,f32
  global=none,host,device,each,both global-value layout=plain,blocked,prepacked)
expect_flags("bench repack" rows k batch pad shift out-pad out-shift layout=plain,blocked,prepacked
  out-layout=plain,blocked,prepacked)
expect_flags("bench bsr" m n k block sparsity block-width b-block b-block-width b-sparsity
  pattern=equal,random,power,2-0-2 shuffle duplicates empty-rows dtype=f16,bf16
  out-dtype=same,f16,bf16,f32 index=i32,i64 values-order=row,col b-order=row,col out-order=row,col
  update no-merge typical-n fault=none,column,offsets pad shift out-pad out-shift)

# And the keys of its JSON.
function(expect_keys command)
  expect("${command} --json" 0)
  foreach(path IN LISTS ARGN)
    string(REPLACE "." ";" path ${path})
    string(JSON type TYPE "${out}" ${path})
  endforeach()
endfunction()

expect_keys("info" version devices.0.device devices.0.name devices.0.supported
  devices.0.compute_capability devices.0.processors devices.0.driver_version devices.0.clock_khz
  devices.0.memory_bytes devices.0.cache_bytes devices.0.memory_bytes_per_second variants.0.operator
  variants.0.name variants.0.backend variants.0.available)
expect_keys("check merge --device cpu --cases 1 --large 0 --no-edges" passed device device_name seed
  cases skipped_huge seconds results.0.operator results.0.variant results.0.passed
  results.0.random_cases results.0.edge_cases results.0.large_cases results.0.worst_error
  results.0.seconds results.0.failure results.0.repeat)
expect_keys("bench merge --seq-q 1 ${quick}" operator case flags version device device_name
  requested variant sets warmups samples calls_per_sample flops bytes rotated_mb median_us mean_us
  p99_us std_us min_us tflops tb_per_s roofline_share worst_error limit verified failure repeat)
