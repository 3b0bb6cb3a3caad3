"""Twenty explicit kernels as their users would first write them, with no spec and no tuning.

kernels.tile, tile_style.py   ten kernels, and the functions that launch them
triton_style.py               ten more, as Triton's users write them
rows.py                       the inputs and the peers of each
command.py                    `python -m benchmarks explicit`
"""
