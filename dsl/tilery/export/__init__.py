"""`tilery export`: a spec as a C function.

It is planned as a call from Python is, but once for every shape: sizes and strides are terms, and
what Python would refuse becomes a check in the function.

planner.py    the function's parameters, workspace and actions
overlap.py    when two of its arrays share memory
variants.py   compiles each kernel, for the values that constants.py finds, in each of forms.py's
typical.py    the call that a declared kernel's schedule is chosen for
header.py     describes the result
"""
