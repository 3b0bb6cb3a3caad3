"""Loads compiled kernels into this process, and runs their programs on threads."""
