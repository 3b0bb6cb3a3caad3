"""Writes a stage as the text of an explicit kernel. `kernel.py` is the way in."""
