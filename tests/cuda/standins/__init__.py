"""NVIDIA's and the kernel authors' libraries, on CPU tensors. Our own code runs on top unchanged.

Each computes what its vendor documents, and rejects what the real one rejects or gets wrong.
"""
