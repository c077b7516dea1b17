"""A fixed list of cases for the runner: every operator, format, type and backward pass on CUDA.

They are planned on the spot, or else come from a folder that `export` wrote for a machine without
TVM. Only `export` and `plans` need more than NumPy, torch and tvm_ffi.
"""

# Within the folder: the plans' recorded kernel calls.
ARCHIVE = "cases.zip"
