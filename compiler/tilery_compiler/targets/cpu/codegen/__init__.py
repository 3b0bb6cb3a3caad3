"""Writes the LLVM code of a kernel for a CPU.

storage.py   which tiles are kept in scratch memory; the others are computed where they are used
context.py   what all the others share
kernel.py    scalars and control flow; grid.py writes the loop over programs
nest.py      the loops over tiles, with fusion.py and lanes.py
vectors.py   their accesses, with probes.py
"""
