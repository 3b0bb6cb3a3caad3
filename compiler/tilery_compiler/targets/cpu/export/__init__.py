"""Object files for programs without Python: kernels, and a C function that checks and runs them.

terms.py     the arithmetic that the function does on its arguments
launcher.py  what the function does, and its LLVM text
linking.py   joins it with its kernels and threads.ll
"""
