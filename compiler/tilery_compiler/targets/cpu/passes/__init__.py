"""The CPU's IR passes, which prepare.py runs in order.

counting.py, expansions.py   replace ops that the code generator does not know
retiling/                    chooses other tiles
hints.py                     records what the access analysis proves
trim.py, unwrapping.py       use what a dot may skip
streaming.py, prefetch.py    add how memory is best reached
"""
