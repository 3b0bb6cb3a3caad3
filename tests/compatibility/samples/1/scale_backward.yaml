version: 1
name: scale_backward
source: scale_backward.py
types:
  T: [f32, f16]
params:
  grad_y: T[...M, N]
  factor: f32
  grad_x: out T[...M, N]
bind: {source: grad_y, target: grad_x, n: M * N}
launch:
  grid: cdiv(M * N, BLOCK)
  constants: {BLOCK: 32}
