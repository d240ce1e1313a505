# Adds Muon's products to tf_optim_core. Of TF_OPTIM_EIGEN_DIR it includes Eigen alone.
target_sources(tf_optim_core PRIVATE cc/muon/newton_schulz.cc)
foreach(name ${TF_OPTIM_INSTRUCTION_SETS})
  add_library(tf_optim_product_${name} OBJECT cc/muon/product.cc)
  target_include_directories(tf_optim_product_${name} SYSTEM PRIVATE "${TF_OPTIM_EIGEN_DIR}")
  target_compile_definitions(tf_optim_product_${name} PRIVATE
    NDEBUG TF_OPTIM_TARGET=${name} Eigen=Eigen_${name})
  target_compile_options(tf_optim_product_${name} PRIVATE ${TF_OPTIM_FLAGS_${name}})
  target_sources(tf_optim_core PRIVATE $<TARGET_OBJECTS:tf_optim_product_${name}>)
endforeach()
