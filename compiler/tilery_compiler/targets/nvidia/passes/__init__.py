"""The IR passes for NVIDIA GPUs, which prepare.py runs in order.

expansions.py                replaces ops that the code generator does not know
padding.py, clusters.py      sides that are powers of two; a part for each block of a cluster
coalescing.py, units.py      how wide each access is; which unit does each dot
lookahead.py, tma.py         loads that may run ahead; accesses for the tensor memory accelerator
pointers.py, indices.py      cheaper addresses and masks
assign.py, sums.py           a layout for every tile; sums that can use multiply-adds
nests.py                     one loop in place of a nest that sums products
pipeline.py, overlap.py      asynchronous copies; dots that run on into the next trip
specialize.py, consumers.py  the same with a producer warp, if that is asked for
persistent.py                blocks that run many programs, likewise
allocate.py, barriers.py     shared memory, and the waiting that it takes
"""
