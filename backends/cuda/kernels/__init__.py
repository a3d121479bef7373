"""Triton kernels. Nothing here is tuned while serving.

Triton compiles a variant for each integer argument that is 1 or a multiple of 16. So an integer
that changes from step to step is listed in `do_not_specialize`, or serving would compile.
"""
