"""What the code generator for NVIDIA GPUs and those who run its PTX agree on."""
