version: 1
name: negate
source: rows.tile
types: {T: [f32]}
params:
  x: T[M, N]
  y: out T[M, N]
bind: {x_ptr: x, y_ptr: y, n_cols: N, row_stride: "stride(x, 0)"}
launch:
  grid: [M]
  constants: {BLOCK: next_power_of_2(N)}
test:
  reference: numpy:negative
