"""The CPU's IR passes, which prepare.py runs in order.

counting.py, expansions.py   replace ops that the code generator does not know
narrow_floats.py             computes chains of 16-bit floats with fewer casts
narrow_operands.py           gives products the operands of dot instructions
fused_sums.py                lets sums of products take multiply-adds
short_loops.py               unrolls loops over a few taps
retiling/                    chooses other tiles
hints.py, interiors.py       record what the access analysis proves
trim.py, unwrapping.py       use what a dot may skip
streaming.py, prefetch.py    add how memory is best reached
"""
