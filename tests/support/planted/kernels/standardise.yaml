version: 1
name: standardise
source: pointers.py
types: {T: [f32, f16]}
params: {x: "T[M, N]", y: "out T[M, N]"}
bind: {x_ptr: x, y_ptr: y, width: N}
launch:
  grid: M
  constants: {BLOCK_SIZE: next_power_of_2(N)}
test: {reference: "plain.py:standardise"}
