"""From a declared kernel's source to its `Graph`.

The first phase is here. It runs the walker of `frontend.lowering`, which decides scopes, constants,
helpers and control flow, with each run-time value as a scalar of the IR. It settles every type.
What needs axes is left in the IR as a call, for the second phase in `declared.building` to make.

kernel.py      the walker, and the kernel's parameters
deferring.py   the ops that are left for the second phase
arithmetic.py  promotion, and the operators
functions.py   what each built-in means here
combining.py   the built-ins that run along axes
arrays.py      parameters and local arrays, and their elements
"""

from tilery.declared.lowering.kernel import graph_of

__all__ = ["graph_of"]
