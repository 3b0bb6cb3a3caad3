version: 1
name: blur
source: blur.tile
types:
  T: [f32, f16, bf16]
launch:
  grid:
    - cdiv(C, BC)
    - cdiv(R, BR)
  constants: {BR: 16, BC: 4096}
