"""A folder that checks and times the CUDA kernels on a machine without TVM.

`export` and `plans` write it. The other modules run in it, with only NumPy and torch.
"""

# Within the folder: the recorded kernel calls, and tvm_ffi's headers and library.
ARCHIVE, FFI = "cases.zip", "ffi"
