"""Launch heuristics: block sizes, warps, splits and tuning candidates for a device.

A heuristic computes nothing at a call. It writes the expressions that a spec's author would have
written for that device, so whatever runs, tunes or exports a spec needs to know no more.

heuristic.py  what a spec states, and the expressions that it stands for
cpu.py gpu.py the rules, in terms of problem.py and formulas.py
"""
