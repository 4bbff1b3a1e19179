"""Compiling CUDA C++ at run time, and launching it."""
