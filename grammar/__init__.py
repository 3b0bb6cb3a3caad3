"""The lark grammar of kernels, spec expressions and parameter types (data only)."""
