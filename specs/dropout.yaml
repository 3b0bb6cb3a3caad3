version: 1
name: dropout
doc: Zeroes each element with probability p and divides the rest by 1 - p, by a seed.
source: dropout.tile
types:
  T: [f32, f16, bf16]
require:
  - 0 <= p <= 1
launch:
  heuristic:
    kind: pointwise
    blocks: {BLOCK: N}
test:
  reference: references.py:dropout
  cases:
    - {N: 1000000, p: 0.1, seed: 7}
    - {N: 4097, p: 0.75, seed: -1234567890123}
    - {N: 100, p: 1, seed: 0}
