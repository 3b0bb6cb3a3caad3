version: 1
name: add
doc: The sum of two arrays of one shape, element by element.
source: add.tile
backward: add_backward.yaml
types:
  T: [f32, f16, bf16, f64, i32, i64]
launch:
  heuristic:
    kind: pointwise
    blocks: {BLOCK: N}
test:
  reference: numpy:add
  cases:
    - {N: 4000000}
    - {N: 16385, T: i32}
