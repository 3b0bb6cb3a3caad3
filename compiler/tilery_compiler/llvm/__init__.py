"""What the back ends that go through LLVM share: writing its IR, and each op's meaning in it.

emitter.py      writes instructions, for a machine with the features.py; blocks.py holds their text
host.py         adds calls of C, and lines.py source positions
elementwise.py  each op, with convert.py, floats.py, math/, atomics.py and types.py
extern.py       links users' libraries
jit.py          makes machine code, which loading.py and coff.py put into this process
"""
