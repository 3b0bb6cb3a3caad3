"""What the commands check and test kernels with."""
