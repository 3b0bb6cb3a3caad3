version: 1
name: rope
doc: >
  Rotary position embedding of [..., heads, positions, features], from the cosine and sine of an
  angle for each position and pair of features.
source: rope.tile
declared: rope_declared
types:
  T: [f32, f16, bf16]
  U: [f32, f16, bf16]
require:
  - D % 2 == 0
launch:
  heuristic:
    kind: pointwise
    blocks: {BLOCK: S}
    batch: [H, B]
    width: D
test:
  reference: references.py:rope
  cases:
    - {B: 2, H: 16, S: 1024, D: 128}
    - {B: 1, H: 3, S: 67, D: 10, INTERLEAVED: true}
