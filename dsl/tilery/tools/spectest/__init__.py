"""`tilery test`: tries a spec on calls that are made up from the spec alone.

A trial is a mapping like the command's NAME=VALUE arguments: sizes, types, scalars, constants, and
for an array the name of an arrangement in memory, or None to leave it out.

arrangements.py   arrays with given values and awkward strides
calls.py          calls an op on them, and finds outputs that it left unwritten
runner.py         runs one trial and judges it
stress.py         runs it again with the tiles of tilings.py and the inputs of values.py
overflow.py       finds, with no reference, results that an overflow destroys
gradients.py      judges its `backward`, by differences.py
trials.py         chooses the trials; shrinking.py simplifies one that failed
session.py        puts them together
"""
