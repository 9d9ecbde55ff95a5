# Usage: cmake -DFATBIN=<file> -P CompileKernels.cmake -- <nvcc command>
#
# ptxas reports serialised wgmma, an ignored setmaxnreg and spills as mere information. Each costs
# much of a kernel's speed, so here they fail the build. The report is kept in <file>.log.
# Registers are budgeted for the families' own targets, so portable code may spill on another GPU.
# With -DLENIENT=ON they are a warning.

set(command)
set(in_command OFF)
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE ${last})
  if(in_command)
    list(APPEND command "${CMAKE_ARGV${index}}")
  elseif(CMAKE_ARGV${index} STREQUAL "--")
    set(in_command ON)
  endif()
endforeach()

execute_process(COMMAND ${command} RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
file(WRITE ${FATBIN}.log "${log}")
if(NOT status EQUAL 0)
  message(NOTICE "${log}")
  message(FATAL_ERROR "nvcc failed")
endif()

string(REGEX MATCHALL "[^\n]*(C75[0-9][0-9]|Performance Loss|is injected)[^\n]*" slow "${log}")
string(REGEX REPLACE "for 'sm_(8[1-9]|90|1[0-9][0-9])'\n[^\n]*\n[^\n]*" "" budgeted "${log}")
string(REGEX MATCHALL "properties for [^\n]*\n[^\n]* [1-9][0-9]* bytes spill stores[^\n]*" spills
       "${budgeted}")
if((slow OR spills) AND LENIENT)
  string(JOIN "\n" findings ${slow} ${spills})
  message(WARNING "With this nvcc, some kernels will be slower than measured:\n${findings}")
elseif(slow OR spills)
  file(REMOVE ${FATBIN})
  string(JOIN "\n" findings ${slow} ${spills})
  message(NOTICE "${findings}")
  message(FATAL_ERROR "ptxas serialised wgmma, ignored setmaxnreg or spilled: see ${FATBIN}.log")
endif()
if(log MATCHES "warning")
  message(NOTICE "${log}")
endif()
