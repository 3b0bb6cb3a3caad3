"""The second phase of lowering: from a declared kernel's scalar IR to its graph.

blocks.py      walks the IR, and turns branches into `where` and guards
loops.py       run-time loops, and the axes of what they carry
site.py        the state of that walk, and the ops that the first phase leaves for it
domain.py      the set of index tuples that the axes define, and its projections
reductions.py  reductions and scans
accesses.py    reads and stores
local.py       local arrays
extents.py     how far their indices reach
stores.py      the ranges of a store, and the checks on its axes
collisions.py  finds an index that computes one place twice
integers.py    indices in i64, and what can be proved about them
"""
