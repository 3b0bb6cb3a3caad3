"""Passes that trade the tiles that a kernel was written with for ones that suit a CPU.

accumulators.py  reduces in each trip, so that no loop carries a tile only to sum it
narrowing.py     fewer rows at a time: for products that are mostly padding, and loops along rows
merging.py       longer rows, by running neighbouring programs as one
segments.py      rows that end where a `%` or `//` jumps
flattening.py    one long row for a last axis of up to 4 and the one before it
unrolling.py     or else a tile for each place along that axis

Narrowing, merging and segments copy the kernel through resizing.py. Two of them loop over it
through strips.py.
"""
