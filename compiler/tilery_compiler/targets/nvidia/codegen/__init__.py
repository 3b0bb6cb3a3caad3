"""Writes the LLVM code of one GPU thread."""
