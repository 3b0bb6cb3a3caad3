"""The spec schema and the kernel library (data only)."""
