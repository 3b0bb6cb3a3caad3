"""Checks calls, compiles what they need, and launches it."""
