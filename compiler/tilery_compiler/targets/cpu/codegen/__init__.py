"""Writes the LLVM code of a kernel for a CPU.

storage.py   which tiles are kept in scratch memory; the others are computed where they are used
context.py   what all the others share
kernel.py    scalars and control flow; grid.py writes the loop over programs
nest.py      the loops over tiles, with fusion.py, intervals.py and lanes.py
sinks.py     what takes a loop's vectors: stores and copies; combine.py has reductions and scans
vectors.py   the loops' accesses, with probes.py and neighbours.py
dot.py       products, which have loops of their own, as transpose.py's transposes do
"""
