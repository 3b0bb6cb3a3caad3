version: 1
name: conv2d
doc: The declared convolution, with the tiles of the one that `ptx.py` gives to Triton.
source: ../../specs/conv2d.tile
kernel: conv2d_declared
types:
  T: [f16]
launch:
  cuda:
    tiles: {f: 128, p: 2, q: 64, c: 32}
