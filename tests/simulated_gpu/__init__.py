"""A CUDA driver whose GPUs are simulated on the CPU. README.md says what runs on it.

driver/     libcuda.so.1: devices, contexts, streams, memory and launches
host/       one engine for its kernels: their source, compiled by g++ and run on fibers
ptx/        the other engine: an interpreter of what NVIDIA's compilers emit
compilers/  make the real NVRTC and XLA hand over PTX in place of machine code
libraries/  the runtime, cuBLAS, cuDNN and NVML, as far as TensorFlow needs them
scenarios/  tests that train on TensorFlow's GPU devices
"""
