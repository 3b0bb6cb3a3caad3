"""Repeats a call without planning it again, and mostly without running any Python.

Python plans and runs a call as usual. If it comes again, what it did is recorded under the call's
fingerprint, and from then on one native builtin, shared by all kernels, looks it up and replays it.
Whatever that builtin does not know goes to Python before anything has run, so errors have one home.

records.py       what is recorded, as named tuples that the native code reads in place
guards.py        what must be unchanged in the process for any record to hold
recorder.py      makes records of plans; devices.py has what differs on a GPU
store.py         keeps those of one kernel or op, and is all that the rest of the runtime uses
native.py        loads the builtin, which entries.py, fingerprint.py, replay.py and steps.py write
"""
