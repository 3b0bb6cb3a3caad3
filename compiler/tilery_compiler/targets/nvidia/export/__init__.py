"""C source for programs without Python: PTX, and a function that checks and launches it.

calculator.py  the arithmetic that the function does on its arguments, with numbers.c
moves.py       kernels for its fills and copies
kernels.py     the tables that describe kernels to launching.c
source.py      the function, and the whole file
"""
