"""Reads YAML specs: positions, structure, then meaning."""
