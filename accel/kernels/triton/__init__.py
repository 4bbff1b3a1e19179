"""The kernels of TRITON_ATTN. Importing any but `traits` and `tiles` needs triton."""
