"""Reads YAML specs. reader.py takes one through these steps:

origins.py   gives its text, from the disk or from bindings
document.py  parses YAML, keeping each value's place
schema.py    checks its structure
launches.py  checks that each `launch` suits its kind of kernel
model.py     holds the result, with what heuristics.py and the tuning files of tuned.py add
meaning.py   checks its names against its kernels
"""
