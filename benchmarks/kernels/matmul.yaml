version: 1
name: matmul
doc: The declared product, with the tiles of the one that `ptx.py` gives to Triton.
source: ../declared/learning.tile
kernel: matmul
types:
  T: [f16]
launch:
  cuda:
    tiles: {m: 128, n: 128, k: 32}
