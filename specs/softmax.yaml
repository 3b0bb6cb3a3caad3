version: 1
name: softmax
doc: Softmax over the last axis, of any length, computed in float32.
source: softmax.tile
backward: softmax_backward.yaml
types:
  T: [f32, f16, bf16]
require:
  - ROWS == 1 or (ROWS > 1 and N <= BLOCK)
launch:
  heuristic:
    kind: persistent_reduction
    hint: or_loop
    batch: M
    reduce: {BLOCK: N}
  cuda:
    # Starting a program for each of many short rows takes longer than reading them.
    grid:
      - cdiv(M, ROWS)
    constants:
      ROWS: where(M >= 32768 and N <= BLOCK and BLOCK <= 256, 1024 // BLOCK, 1)
test:
  reference: references.py:softmax
  cases:
    - {M: 4096, N: 1000}
    - {M: 3, N: 20001}
  ranges:
    x: [-8, 8]
