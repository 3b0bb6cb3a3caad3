"""Repeats a call without planning it again, and mostly without running any Python.

Python plans and runs a call as usual. If it comes again, what it did is recorded under the call's
fingerprint, and from then on one native builtin, shared by all kernels, looks it up and replays it.
Whatever that builtin does not know goes to Python before anything has run, so errors have one home.

The rest of the runtime uses only the first two:

store.py      `Shortcuts`, the recorded calls of one kernel or op
guards.py     `Observations`, of what must be unchanged in the process for a shortcut to hold
records.py    what is recorded, as named tuples that the native code reads in place
recorder.py   makes a shortcut of a plan, with outputs.py
loader.py     loads the builtin, which entries.py, fingerprint.py and replay.py write
objects.py    how that code reads Python's objects; addresses.py asks those that it cannot read
"""
