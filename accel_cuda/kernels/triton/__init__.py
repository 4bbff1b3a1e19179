"""The kernels of TRITON_ATTN. Importing any but `form` and `tiles` needs triton."""
