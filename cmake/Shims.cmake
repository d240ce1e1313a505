# One op library for each TensorFlow in TF_OPTIM_TENSORFLOWS. Each is a thin shim on tf_optim_core.
set(TF_OPTIM_TENSORFLOWS "" CACHE STRING "A list of VERSION=FOLDER, each a 'tensorflow' package")
if(NOT TF_OPTIM_TENSORFLOWS)
  message(FATAL_ERROR "Set TF_OPTIM_TENSORFLOWS, or TF_OPTIM_OPS=OFF")
endif()

file(GLOB sources CONFIGURE_DEPENDS cc/ops/*.cc)
foreach(entry ${TF_OPTIM_TENSORFLOWS})
  string(REGEX MATCH "^(2\\.([0-9]+)[^=]*)=(.+)$" matched "${entry}")
  set(version "${CMAKE_MATCH_1}")
  set(minor "${CMAKE_MATCH_2}")
  set(tf "${CMAKE_MATCH_3}")
  if(NOT EXISTS "${tf}/libtensorflow_framework.so.2")
    message(FATAL_ERROR "'${entry}' is not a version of TensorFlow 2 and its folder")
  endif()

  set(shim tf_optim_ops_2_${minor})
  add_library(${shim} MODULE ${sources})
  target_include_directories(${shim} SYSTEM PRIVATE "${tf}/include")
  # NDEBUG must match TensorFlow's own build, whatever ours is.
  target_compile_definitions(${shim} PRIVATE
    NDEBUG _GLIBCXX_USE_CXX11_ABI=1 EIGEN_MAX_ALIGN_BYTES=64 TF_OPTIM_TENSORFLOW_MINOR=${minor})
  target_compile_options(${shim} PRIVATE -O2 -Wno-deprecated-declarations)
  target_link_libraries(${shim} PRIVATE tf_optim_core "${tf}/libtensorflow_framework.so.2")
  # Parsing TensorFlow's headers takes most of the time, so they are parsed once. TensorFlow is
  # already loaded when a shim is, so only the core needs a search path.
  set_target_properties(${shim} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
    INSTALL_RPATH "$ORIGIN" LIBRARY_OUTPUT_DIRECTORY "${TF_OPTIM_NATIVE_DIR}")
  set(TF_OPTIM_EIGEN_DIR "${tf}/include")
endforeach()
