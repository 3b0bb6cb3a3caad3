"""Carries out the plans of calls, in Python or in native code."""
