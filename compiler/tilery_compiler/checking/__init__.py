"""Bounds checks for any back end, and the account of arrays that they share with the interpreter.

arrays.py   which bytes belong to an argument, and how to name one of them
bounds.py   the pass that puts a check before each access
native.py   a back end with that pass added, whose launches supply the bounds
"""

#: After the name of a target, asks for code that checks the bounds of its accesses.
CHECKED = "+check"
