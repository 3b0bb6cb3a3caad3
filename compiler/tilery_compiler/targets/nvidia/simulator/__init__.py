"""Runs PTX on the host, and reports what a GPU would refuse or get right only by luck.

executable.py   launches what we compiled, by its manifest
parser.py       text to syntax.py
kernel.py       decodes an entry and launches it
forms.py        finds each opcode among the definitions in instructions/, which take operands.py
scheduler.py    runs the threads of a batch.py, one NumPy operation for all of them
memory.py       bounds and alignment; shared.py and clocks.py find races and missing waits
tensor_maps.py  the 128 bytes of a map
ordering.py     the order of a program's accesses to global memory
profile.py      coalescing and bank conflicts

The tests run Triton's PTX, which is known to be right on GPUs: it must give NumPy's results and
raise no alarm. They then remove its barriers, waits and fences, or change its swizzles, and expect
a report or a wrong result. Single instructions are checked against exact arithmetic.
"""
