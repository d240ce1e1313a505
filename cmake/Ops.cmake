# The op library, built against the TensorFlow wheel in TF_OPTIM_TENSORFLOW_DIR.
set(TF_OPTIM_TENSORFLOW_DIR "" CACHE PATH "The installed 'tensorflow' package folder")
set(TF_OPTIM_TENSORFLOW_VERSION "" CACHE STRING "Its version")
if(NOT EXISTS "${TF_OPTIM_TENSORFLOW_DIR}/libtensorflow_framework.so.2" OR NOT TF_OPTIM_TENSORFLOW_VERSION)
  message(FATAL_ERROR "Set TF_OPTIM_TENSORFLOW_DIR and TF_OPTIM_TENSORFLOW_VERSION, or TF_OPTIM_OPS=OFF")
endif()
set(tf "${TF_OPTIM_TENSORFLOW_DIR}")

add_library(tf_optim_ops MODULE
  cc/ops/bundle.cc cc/ops/locked_variables.cc cc/ops/nvrtc_search.cc cc/ops/orthogonalize_op.cc
  cc/ops/quantize_op.cc cc/ops/step_kernels.cc cc/ops/step_ops.cc)
target_include_directories(tf_optim_ops SYSTEM PRIVATE "${tf}/include")
# NDEBUG must match TensorFlow's own build, whatever ours is.
target_compile_definitions(tf_optim_ops PRIVATE NDEBUG _GLIBCXX_USE_CXX11_ABI=1 EIGEN_MAX_ALIGN_BYTES=64)
target_compile_options(tf_optim_ops PRIVATE -O2 -Wno-deprecated-declarations)
target_link_libraries(tf_optim_ops PRIVATE tf_optim_core "${tf}/libtensorflow_framework.so.2")
target_link_options(tf_optim_ops PRIVATE LINKER:--exclude-libs,ALL)
# TensorFlow is already loaded when the library is, so it needs no search path.
set_target_properties(tf_optim_ops PROPERTIES
  SKIP_BUILD_RPATH ON LIBRARY_OUTPUT_DIRECTORY "${TF_OPTIM_OUTPUT_DIR}/tf_optim/_backends/native")

# Muon's products, on the Eigen that TensorFlow ships.
add_library(tf_optim_muon OBJECT cc/muon/newton_schulz.cc)
target_compile_options(tf_optim_muon PRIVATE -Wall -Wextra)
target_link_libraries(tf_optim_ops PRIVATE tf_optim_muon)
foreach(name ${TF_OPTIM_INSTRUCTION_SETS})
  add_library(tf_optim_product_${name} OBJECT cc/muon/product.cc)
  target_include_directories(tf_optim_product_${name} SYSTEM PRIVATE "${tf}/include")
  target_compile_definitions(tf_optim_product_${name} PRIVATE
    NDEBUG TF_OPTIM_TARGET=${name} Eigen=Eigen_${name})
  target_compile_options(tf_optim_product_${name} PRIVATE ${TF_OPTIM_FLAGS_${name}})
  target_link_libraries(tf_optim_ops PRIVATE tf_optim_product_${name})
endforeach()

# Older wheels lack the headers for lowering to XLA. The portable backend serves there.
set(TF_OPTIM_HAS_XLA false)
if(EXISTS "${tf}/include/xla/ffi/api/ffi.h"
   AND EXISTS "${tf}/include/external/llvm-project/mlir/include"
   AND TF_OPTIM_TENSORFLOW_VERSION VERSION_GREATER_EQUAL 2.22)
  set(TF_OPTIM_HAS_XLA true)
  target_sources(tf_optim_ops PRIVATE
    cc/ops/xla/members.cc
    cc/ops/xla/quantize_handlers.cc cc/ops/xla/step_handlers.cc cc/ops/xla/step_lowering.cc)
  target_include_directories(tf_optim_ops SYSTEM PRIVATE
    "${tf}/include/external/highwayhash"
    "${tf}/include/external/farmhash_archive/src"
    "${tf}/include/external/llvm-project/mlir/include")
  target_link_libraries(tf_optim_ops PRIVATE "${tf}/libtensorflow_cc.so.2")
endif()

# What Python checks before it loads the library. It is put in place only after a successful link.
file(CONFIGURE OUTPUT build_info.json CONTENT
  "{\"tensorflow\": \"${TF_OPTIM_TENSORFLOW_VERSION}\", \"cuda\": ${TF_OPTIM_HAS_CUDA}, \"xla\": ${TF_OPTIM_HAS_XLA}}\n")
set_property(TARGET tf_optim_ops APPEND PROPERTY LINK_DEPENDS "${PROJECT_BINARY_DIR}/build_info.json")
add_custom_command(TARGET tf_optim_ops POST_BUILD COMMAND "${CMAKE_COMMAND}" -E copy
  "${PROJECT_BINARY_DIR}/build_info.json" "$<TARGET_FILE_DIR:tf_optim_ops>")
