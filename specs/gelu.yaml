version: 1
name: gelu
doc: The Gaussian error linear unit. APPROXIMATE picks the form with tanh that GPT-2 uses.
source: gelu.tile
backward: gelu_backward.yaml
types:
  T: [f32, f16, bf16]
launch:
  heuristic:
    kind: pointwise
    blocks: {BLOCK: N}
test:
  reference: references.py:gelu
  cases:
    - {N: 1000000}
    - {N: 8193, APPROXIMATE: true}
  ranges:
    x: [-6, 6]
