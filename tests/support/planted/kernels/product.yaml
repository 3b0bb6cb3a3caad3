version: 1
name: product
source: pointers.py
params: {a: "f32[M, K]", b: "f32[K, N]", c: "out f32[M, N]"}
bind: {a_ptr: a, b_ptr: b, c_ptr: c}
launch:
  grid: cdiv(M, BM) * cdiv(N, BN)
  constants: {BM: 64, BN: 32, BK: 16}
test: {reference: "numpy:matmul"}
