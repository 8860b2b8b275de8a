"""Kernels in C for the CPU. They read weights in their stored type, and compute in float32.

The kernels take bare addresses, so the modules here check every shape first.
"""
