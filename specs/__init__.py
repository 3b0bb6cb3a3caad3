"""The spec schema and the kernel library (data, and references that tests load by path)."""
