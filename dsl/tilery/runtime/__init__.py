"""What users call: ops (op.py), kernels (kernel.py, tile_kernels.py) and `autotune`.

Each hands its calls to `tilery.launch`, which gets a plan from `tilery.plan` and carries it out.
`tilery.compat` adds Triton's hooks to kernels, and `tilery.pytorch` intercepts what it must see.
"""
