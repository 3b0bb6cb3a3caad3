version: 1
name: argmax
doc: The index of the first greatest value along the last axis. NaN counts as greatest.
source: argmax.tile
types:
  T: [f32, f16, bf16]
require:
  - N > 0
launch:
  grid:
    - M
  constants:
    BLOCK: min(next_power_of_2(N), 2048)
test:
  reference: references.py:argmax
  cases:
    - {M: 256, N: 32000}
    - {M: 3, N: 2051}
  ranges:
    # Mostly negative, so that padding with zeros would show.
    x: [-8, 1 / N]
