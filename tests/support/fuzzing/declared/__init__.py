"""Random declared kernels, as source text and as plain Python loops.

kernels.py     whole kernels, from statements.py, stores.py and local.py
expressions.py their values, with reductions.py and reads.py
draft.py       what has been written so far; axes.py declares the axes
values.py      an expression in both languages, with bounds on its size and its rounding
case.py        a kernel with its arguments; loops.py runs its Python
checks.py      compares the oracle with the loops and with a target; shrink.py makes a case small
gradients.py   compares a derived gradient with finite differences; smooth.py has more cases
commands.py    campaigns, and what `tests/fuzz.py declared` does

A kernel that cannot be scheduled or differentiated is *refused*. It is *unfit* if its tiles do not
fit the device, an array is huge, or it has no smooth result. A ragged axis has only one parent.
8-bit floats, `u64`, `...` and `|1` in shapes, and arguments that overlap are not generated.
"""
