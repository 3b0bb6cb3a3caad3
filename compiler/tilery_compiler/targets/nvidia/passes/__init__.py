"""The IR passes for NVIDIA GPUs, which prepare.py runs in order.

padding.py, clusters.py      sides that are powers of two; a part for each block of a cluster
coalescing.py, products.py   how wide each access is; which unit does each dot
lookahead.py, tma.py         loads that may run ahead; accesses for the tensor memory accelerator
indices.py                   cheaper masks
assign.py                    a layout for every tile
pipeline.py, overlap.py      asynchronous copies; dots that run on into the next trip
allocate.py, barriers.py     shared memory, and the waiting that it takes
"""
