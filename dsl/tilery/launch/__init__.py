"""Finds the plan of each call, and carries it out.

dispatch.py   keeps the plans of one kernel or op, under the keys of keys.py
executor.py   runs a plan in Python; moves.py copies and fills arrays on a device for it
native/       repeats a call that Python has run, in native code
"""
