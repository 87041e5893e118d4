"""Every operation in Triton: for AMD, for FP4 inputs, and for GPUs that have no CUDA kernel. Start at gemm.py."""
