version: 1
name: sum_of_squares
source: pointers.py
params: {x: "f32[N]", total: "out f32[] = 0"}
bind: {x_ptr: x, total_ptr: total, n: N}
launch:
  grid: cdiv(N, BLOCK)
  constants: {BLOCK: 512}
test: {reference: "plain.py:sum_of_squares"}
