version: 1
name: dropout
doc: Zeroes each element with probability p and divides the rest by 1 - p, by a seed.
source: dropout.tile
types:
  T: [f32, f16, bf16]
require:
  - 0 <= p <= 1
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
  reference: references.py:dropout
  cases:
    - {N: 1000000, p: 0.1, seed: 7}
    - {N: 4097, p: 0.75, seed: -1234567890123}
    - {N: 100, p: 1, seed: 0}
