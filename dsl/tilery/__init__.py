"""Tilery: a tile-kernel language and compiler."""
