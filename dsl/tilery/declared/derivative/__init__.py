"""Reverse-mode differentiation, from a kernel's graph to the text of more declared kernels.

gradient.py     the gradient of a graph; refusals.py words what has none
settling.py     gives each axis one range, and turns loops into traces
sweep.py        passes adjoints from values to their operands
rules.py        each elementwise function's derivative; reductions.py and stores.py have the others
transposing.py  the adjoint of reads, with gathers.py, borders.py and keeping.py
saving.py       what the gradient reads of the forward pass, and does not compute again
kernels.py      the text: its signatures, with statements.py, expressions.py and lowering.py
space.py        axes and proofs, with bounds.py and rebinding.py
terms.py        guarded values and their sums, on algebra.py
"""
