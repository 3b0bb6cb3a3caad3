"""The targets. None imports another."""
