version: 1
name: swiglu_backward
doc: The gradients of `swiglu`.
source: swiglu_backward.tile
types:
  T: [f32, f16, bf16]
test:
  reference: backward_references.py:swiglu
  cases:
    - {M: 512, N: 2816}
    - {M: 37, N: 131}
  ranges:
    gate: [-8, 8]
