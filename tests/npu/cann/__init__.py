"""A mock of CANN, on which the real torch_npu runs with no card. `.ci/run torch-npu` uses it.

`runtime.c` and `build.py` make the library, `values.py` computes what its empty kernels leave
out, and `plugin.py` joins them to pytest.
"""
