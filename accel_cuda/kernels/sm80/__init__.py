"""Decode attention in CUDA C++ for compute capability 8.0 and later, compiled by NVRTC."""
