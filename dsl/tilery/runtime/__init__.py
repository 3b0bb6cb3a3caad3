"""What users call: ops (op.py), kernels (kernel.py, jit.py, tile_kernels.py) and `autotune`.

Each hands its calls to `tilery.launch`, which gets a plan from `tilery.plan` and carries it out.
"""
