"""The CUDA backends: C++ kernels, compiled by NVRTC and launched through the driver. Start at launchers/layer.py."""
