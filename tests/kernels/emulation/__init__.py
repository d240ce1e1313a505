"""Stand-ins for the CUDA driver and NVRTC, on which an ordinary build runs its GPU path."""
