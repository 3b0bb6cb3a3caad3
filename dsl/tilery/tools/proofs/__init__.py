"""Proves, for all sizes, that outputs are written, programs do not race and pointers stay inside.

prover.py     the claims of a spec, over its settings.py; claims.py what each ends as
calls.py      a call's launches, with terms for sizes; kernels.py and generic.py lower them
lanes.py      IR values as terms, with arithmetic.py; accesses.py the loads and stores
coverage.py, faults.py   the claims themselves; witnesses.py and search.py serve them
replay.py     runs a counterexample in the interpreter, which alone can refute a claim
solver.py     z3, on the text of smtlib.py; tactics.py cuts hard queries into easy ones
formulas.py, intervals.py, polynomials.py   the algebra of terms
"""
