"""Calls on arrays that lie on an NVIDIA GPU. It is imported at the first such call.

views.py     one description for all of them; sources.py makes it from each library's arrays
dlpack.py    reads and makes DLPack's capsules
plan.py      runs a call on a stream; moves.py copies and fills arrays of any strides
"""
