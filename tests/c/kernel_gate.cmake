# Gives CompileKernels.cmake a stand-in for nvcc that prints a chosen ptxas report.

set(fatbin ${SCRATCH}/gate.fatbin)
set(compiler ${SCRATCH}/gate_compiler.sh)

# `complaint` is what the gate must print as it fails, or "" if it must pass.
function(expect report exit_code complaint)
  file(REMOVE ${fatbin})
  file(WRITE ${compiler} "touch '${fatbin}'\ncat >&2 <<'END'\n${report}\nEND\nexit ${exit_code}\n")
  execute_process(COMMAND ${CMAKE_COMMAND} -DFATBIN=${fatbin} -P ${GATE} -- sh ${compiler}
                  RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(complaint STREQUAL "")
    if(NOT status EQUAL 0 OR NOT EXISTS ${fatbin})
      message(SEND_ERROR "The gate refused a clean report:\n${report}\n${output}")
    endif()
  elseif(status EQUAL 0 OR NOT output MATCHES "${complaint}")
    message(SEND_ERROR "The gate did not fail with '${complaint}' on:\n${report}\n${output}")
  elseif(exit_code EQUAL 0 AND EXISTS ${fatbin})
    message(SEND_ERROR "The gate kept the fatbin, so the next build would pass:\n${report}")
  endif()
endfunction()

function(report_of kernel spilled)
  set(${kernel} "ptxas info    : Function properties for ${kernel}
    ${spilled} bytes stack frame, ${spilled} bytes spill stores, ${spilled} bytes spill loads
ptxas info    : Used 168 registers, used 16 barriers\n" PARENT_SCOPE)
endfunction()

report_of(clean 0)
report_of(spills_8 8)
report_of(spills_100 100)
set(info "ptxas info    :")

expect("${clean}${clean}" 0 "")
expect("${clean}${spills_8}${clean}" 0 "spills_8")
expect("${spills_100}" 0 "spills_100")
set(entry "${info} Compiling entry function 'kernel' for")
expect("${entry} 'sm_120'\n${spills_8}${entry} 'sm_80'\n${clean}" 0 "")
expect("${entry} 'sm_100f'\n${spills_8}" 0 "spills_8")
expect("${entry} 'sm_120f'\n${spills_8}" 0 "spills_8")
expect("${entry} 'sm_89'\n${clean}${entry} 'sm_80'\n${spills_8}" 0 "spills_8")
expect("${info} (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized \
in the function 'slow'\n${clean}" 0 "serialized")
expect("${clean}${info} (C7508) Potential Performance Loss: 'setmaxnreg' ignored" 0 "C7508")
expect("${clean}${info} warpgroup.wait is injected in around line 90" 0 "is injected")
expect("kernel.cu(3): error: expected an expression" 1 "expected an expression")

file(WRITE ${compiler} "touch '${fatbin}'\ncat >&2 <<'END'\n${spills_8}\nEND\n")
execute_process(COMMAND ${CMAKE_COMMAND} -DFATBIN=${fatbin} -DLENIENT=ON -P ${GATE} -- sh ${compiler}
                RESULT_VARIABLE status ERROR_VARIABLE output)
if(NOT status EQUAL 0 OR NOT EXISTS ${fatbin} OR NOT output MATCHES "spills_8")
  message(SEND_ERROR "A lenient gate must warn and keep the fatbin:\n${output}")
endif()
