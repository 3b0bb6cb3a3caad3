"""All that the back end takes from Inductor, whose modules are private.

compiling.py     runs Inductor, and tries again with fewer ops if a kernel is refused
loops.py         writes the kernels that Inductor has fused
calls.py         takes over its calls of PyTorch's products, and the elementwise loops after them
convolutions.py  lowers those that Tilery has kernels for, with their weights as they lie
freezing.py      keeps it from packing weights for oneDNN alone
"""
