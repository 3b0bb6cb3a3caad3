version: 1
name: segment_sums
source: pointers.py
params: {starts: "i32[M + 1]", x: "f32[N]", y: "out f32[M]"}
bind: {starts_ptr: starts, x_ptr: x, y_ptr: y}
launch:
  grid: M
  constants: {BLOCK: 32}
test: {reference: "plain.py:segment_sums", inputs: "plain.py:segments"}
