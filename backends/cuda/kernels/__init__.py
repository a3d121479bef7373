"""The CUDA backend's Triton kernels. None is tuned or compiled while serving.

ROWS, COLUMNS and DEPTH are the tile sizes often called BLOCK_M, BLOCK_N and BLOCK_K. They, and the
names of the tunable kernels, match what the stored tile tables hold.

Triton compiles a variant for each integer argument that is 1 or a multiple of 16. So an integer
that changes from step to step is listed in `do_not_specialize`, or serving would compile.
"""
