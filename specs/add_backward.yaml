version: 1
name: add_backward
doc: The gradients of `add`.
source: add_backward.tile
types:
  T: [f32, f16, bf16, f64]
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
      i: where(N <= 2**18, 256, where(T == f32 or T == f64, 1024, 2048))
    num_warps: where(N <= 2**18, 1, 4)
    tune:
      key: [next_power_of_2(N)]
      space: {i: [256, 1024, 2048, 4096], num_warps: [1, 4, 8]}
test:
  reference: backward_references.py:add
  cases:
    - {N: 4000000}
    - {N: 16385}
  rtol: 0
  atol: 0
