"""Declared kernels, as far as their meaning. `tilery.scheduling` makes fast code of them.

graph.py     values over named axes, and the stores that make arrays of them
affine.py    integer values as sums of multiples; solving.py solves them for an axis
softmax.py   the form that `softmax` and `logsumexp` have in a graph
lowering/    `graph_of`, from source to graph. Its own phase settles scopes and types
building/    its second phase, which settles axes
oracle/      evaluates a graph with NumPy
derivative/  writes a graph's gradient as more declared kernels
"""
