"""The Hopper backend: CUDA C++ kernels, compiled by NVRTC and launched through the driver."""
