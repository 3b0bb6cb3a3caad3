"""Object files for programs without Python: kernels, and a C function that checks and runs them.

calculator.py  the arithmetic that the function does on its arguments
function.py    the function's LLVM text
linking.py     joins it with its kernels and threads.ll
"""
