import os

# They need TensorFlow's CUDA wheel and the driver that scripts/check_simulated_gpu.sh sets up.
if os.environ.get("TF_OPTIM_TEST_SIMULATED") != "tensorflow":
    collect_ignore = ["scenarios"]
