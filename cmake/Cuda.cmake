# Adds the GPU path to tf_optim_core. It is plain C++, which compiles the kernels at run time, so
# it needs nothing of CUDA here.
if(TF_OPTIM_CUDA STREQUAL "OFF")
  return()
elseif(NOT TF_OPTIM_CUDA MATCHES "^(AUTO|ON)$")
  message(FATAL_ERROR "TF_OPTIM_CUDA must be AUTO, ON or OFF, got '${TF_OPTIM_CUDA}'")
endif()

file(GLOB_RECURSE embedded CONFIGURE_DEPENDS cc/core/*.h cc/cuda/kernels/*.h)
add_custom_command(OUTPUT embedded_sources.cc
  COMMAND sh build_support/embed.sh "${PROJECT_BINARY_DIR}/embedded_sources.cc"
  DEPENDS build_support/embed.sh ${embedded}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" VERBATIM)
file(GLOB sources CONFIGURE_DEPENDS cc/cuda/*.cc)
target_sources(tf_optim_core PRIVATE ${sources} "${PROJECT_BINARY_DIR}/embedded_sources.cc")
target_compile_definitions(tf_optim_core PUBLIC TF_OPTIM_CUDA)
target_link_libraries(tf_optim_core PUBLIC ${CMAKE_DL_LIBS})
