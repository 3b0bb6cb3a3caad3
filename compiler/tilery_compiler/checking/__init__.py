"""Bounds checks for any back end, and the account of arrays that they share with the interpreter.

arrays.py   which bytes belong to an argument, and how to name one of them
bounds.py   the pass that puts a check before each access
native.py   launches such code, and supplies the bounds
"""
