# tf_optim_core: planning, validation and the CPU kernels. It needs neither TensorFlow nor Python.
add_library(tf_optim_core SHARED
  cc/api/ask.cc cc/host/array.cc cc/host/bind.cc cc/host/job.cc cc/host/plan.cc cc/host/quantize.cc
  cc/host/scalars.cc cc/cpu/dispatch.cc cc/cpu/parallel.cc cc/cpu/run.cc)
target_compile_options(tf_optim_core PRIVATE -Wall -Wextra)
target_link_libraries(tf_optim_core PUBLIC Threads::Threads)
set_target_properties(tf_optim_core PROPERTIES
  CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY "${TF_OPTIM_NATIVE_DIR}")
target_compile_options(tf_optim_core PRIVATE -fno-semantic-interposition)

# No errno and no traps let loops with roots and selects vectorise; neither changes a result.
# No contraction into FMA makes every instruction set give the same bits.
# -Wno-psabi drops notes, on Arm, about calling code that GCC 9 compiled.
set(TF_OPTIM_KERNEL_FLAGS -Wall -Wextra -Wno-psabi -fno-math-errno -fno-trapping-math -ffp-contract=off)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Interleaves the even and the odd elements' chains in cc/cpu/narrow.h, with few spills.
  list(APPEND TF_OPTIM_KERNEL_FLAGS -fschedule-insns -fsched-pressure)
endif()

function(add_instruction_set name)
  add_library(tf_optim_${name} OBJECT cc/cpu/kernels.cc)
  target_compile_definitions(tf_optim_${name} PRIVATE TF_OPTIM_TARGET=${name})
  target_compile_options(tf_optim_${name} PRIVATE ${TF_OPTIM_KERNEL_FLAGS} ${ARGN})
  target_sources(tf_optim_core PRIVATE $<TARGET_OBJECTS:tf_optim_${name}>)
  set(TF_OPTIM_INSTRUCTION_SETS ${TF_OPTIM_INSTRUCTION_SETS} ${name} PARENT_SCOPE)
  set(TF_OPTIM_FLAGS_${name} ${ARGN} PARENT_SCOPE)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mf16c -mfma)
  add_instruction_set(avx512 -mf16c -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()
