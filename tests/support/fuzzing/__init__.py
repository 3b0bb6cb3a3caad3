"""Differential fuzzing of the compiler. `tests/fuzz.py` runs campaigns.

kernels.py   random kernels, built from accesses.py and expressions.py
case.py      a kernel with its launch, and their text
checks.py    runs a case at every stage of a target; facts.py holds the analyses to what is seen
shrink.py    makes a failing case small; isolation.py outlives a crash or a hang
declared/    random declared kernels, against the oracle
"""
