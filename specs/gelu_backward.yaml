version: 1
name: gelu_backward
doc: The gradient of `gelu`.
source: gelu_backward.tile
types:
  T: [f32, f16, bf16]
launch:
  cpu:
    # With the scheduler's shorter tiles, middling sizes were slower on two threads.
    tiles:
      i: where(N < 2**18, 4096, 16384)
    tune:
      key: [next_power_of_2(N)]
      space: {i: [1024, 4096, 16384, 65536]}
  cuda:
    # The `pointwise` heuristic's choice for an H100, where it was timed.
    tiles:
      i: where(N <= 2**18, 256, where(T == f32, 1024, 2048))
    num_warps: where(N <= 2**18, 1, 4)
    tune:
      key: [next_power_of_2(N)]
      space: {i: [256, 1024, 2048, 4096], num_warps: [1, 4, 8]}
test:
  reference: backward_references.py:gelu
  cases:
    - {N: 1000000}
    - {N: 8193, APPROXIMATE: true}
  ranges:
    x: [-6, 6]
