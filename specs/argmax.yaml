version: 1
name: argmax
doc: The index of the first greatest value along the last axis. NaN counts as greatest.
source: argmax.tile
types:
  T: [f32, f16, bf16]
require:
  - N > 0
launch:
  heuristic:
    kind: reduction
    hint: inner
    batch: M
    reduce: {BLOCK: N}
test:
  reference: references.py:argmax
  cases:
    - {M: 256, N: 32000}
    - {M: 3, N: 2051}
  ranges:
    # Mostly negative, so that padding with zeros would show.
    x: [-8, 1 / N]
