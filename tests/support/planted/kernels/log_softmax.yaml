version: 1
name: log_softmax
source: pointers.py
params: {x: "f32[M, N]", y: "out f32[M, N]"}
bind: {x_ptr: x, y_ptr: y, x_stride: "stride(x, 0)", width: N}
launch:
  grid: M
  constants: {BLOCK_SIZE: next_power_of_2(N)}
test: {reference: "plain.py:log_softmax"}
