"""The tile IR: typed SSA over scalars and fixed-size tiles, with structured control flow.

core.py, types.py       its nodes and types
ops/                    one record for each op, made of rules.py and numerics.py; axes.py reads them
builder.py, rewrite.py  how ops are made, and how passes change them
verifier.py             what must hold after each pass
printer.py, parser.py   its text
"""
