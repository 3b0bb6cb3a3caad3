version: 1
name: softplus
source: pointers.py
params: {x: "f32[N]", y: "out f32[N]"}
bind: {x_ptr: x, y_ptr: y, n: N}
launch:
  grid: min(cdiv(N, BLOCK), 128)
  constants: {BLOCK: 1024}
test: {reference: "plain.py:softplus"}
