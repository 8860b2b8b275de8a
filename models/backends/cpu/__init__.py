"""Kernels in C for the CPU. Each has a twin in plain torch, which is its reference.

They read weights as the checkpoint stores them and compute in float32. They are given bare
addresses, so the modules here check every shape first.
"""
