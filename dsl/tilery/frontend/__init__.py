"""From source text to tile IR."""
