version: 1
name: axpy
source: pointers.py
params: {x: "f32[N]", y: "f32[N]", alpha: f32, z: "out f32[N]"}
bind: {x_ptr: x, y_ptr: y, z_ptr: z, n: N}
launch:
  grid: cdiv(N, BLOCK_SIZE)
  constants: {BLOCK_SIZE: 1024}
test: {reference: "plain.py:axpy"}
