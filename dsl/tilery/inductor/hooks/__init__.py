"""All that the back end takes from Inductor, whose modules are private.

compiling.py  runs Inductor, and tries again with fewer ops if a kernel is refused
loops.py      writes the kernels that Inductor has fused
calls.py      takes over its calls of PyTorch's products, and the elementwise loops after them
"""
