"""Checks calls, compiles what they need, and launches it.

A call starts in op.py or kernel.py (jit.py, tile_kernels.py), and then goes through:

dispatch.py   opens the arguments (arrays.py, values.py), and finds their plan
planner.py    makes a plan that is missing (binding.py, scope.py, specializer.py, tuned.py)
variants.py   lowers and compiles what that plan launches; freshness.py says when to do so again
overlap.py    finds the inputs that an op must copy before it writes
plan.py       allocates, copies and launches
shortcuts/    repeats the call in native code; devices/ runs it on a GPU's arrays

autotuning.py and compiling.py are `tilery.autotune` and `tilery.compile`. samples.py, dry_run.py
and reference.py make up and judge the calls of the commands.
"""
