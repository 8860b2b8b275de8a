"""Triton kernels for GPUs. They compute in float32, whatever types they read and write."""
