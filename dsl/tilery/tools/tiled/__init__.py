"""`tilery compile --emit tiled`: the schedule of one call, as files that an author can take over.

kernels.py  the `.tile` file
spec.py     its spec
"""

#: Starts both files.
MARK = "# Written by `tilery compile --emit tiled`"
