"""What users call. Each hands its calls to `tilery.launch`, which gets a plan and carries it out.

op.py          a spec as a function; pullbacks.py gives its gradients without PyTorch
kernel.py      bare kernels: of tile_kernels.py, python_dispatch.py, or saved.py's stages
compiled.py    one variant, as its user holds it
autotuning.py  `autotune`, with decorators.py, snapshots.py and postponing.py
tuner.py       the search that it shares with `tilery tune`; timing.py is the timer

`tilery.compat` adds Triton's hooks to kernels, and `tilery.pytorch` sets that of interception.py.
"""
