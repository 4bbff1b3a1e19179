"""Attention in CUDA C++ for compute capability 9.0, compiled at run time by NVRTC."""
