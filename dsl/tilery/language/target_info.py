"""Triton's questions about the target, with which kernels guard one vendor's instructions.

A kernel has one meaning on every target, so each answer leads to its portable path.
"""

from __future__ import annotations


def current_target() -> None:
    return None


def is_cuda() -> bool:
    return False


def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    return False


is_hip = is_hip_cdna3 = is_hip_cdna4 = is_hip_gfx1250 = is_cuda
