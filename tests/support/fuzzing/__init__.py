"""Differential fuzzing of the compiler. `tests/fuzz.py` runs campaigns.

kernels.py   random kernels, built from accesses.py and expressions.py
case.py      a kernel with its launch, and their text
checks.py    runs a case at every stage of a target; facts.py holds the analyses to what is seen
shrink.py    makes a failing case small; isolation.py outlives a crash or a hang
declared/    random declared kernels, against the oracle

Approximated functions such as `exp`, and `hint`, `print` and `extern`, are not generated. Two rare
cases rest on other tests: `wgmma` products that run into the next iteration (test_products.py), and
stores that overlap between iterations (test_segments.py).
"""
