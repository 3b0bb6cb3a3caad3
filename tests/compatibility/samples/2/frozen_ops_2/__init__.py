# Written by `tilery bindgen`. Do not edit: change the spec, and run it again.
# ruff: noqa: I001, RUF100
"""Tilery ops."""

from ._scale import scale
from ._sum_of_peaks import sum_of_peaks

__all__ = [
    "scale",
    "sum_of_peaks",
]
