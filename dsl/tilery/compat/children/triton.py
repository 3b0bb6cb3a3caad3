"""Replaces itself with Tilery's stand-in for Triton."""

import importlib
import sys

from tilery.compat import install

del sys.modules["triton"]
install()
importlib.import_module("triton")
