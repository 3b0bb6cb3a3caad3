version: 1
name: attention
doc: Declared attention, with the tiles of the one that `ptx.py` gives to Triton.
source: ../declared/learning.tile
kernel: causal_attention
types:
  T: [f16]
launch:
  cuda:
    tiles: {i: 128, j: 64}
