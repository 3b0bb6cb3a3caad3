"""The variables of the environment that each call must look at."""

from __future__ import annotations

from functools import lru_cache

from tilery.plan.targets import chosen, current_target
from tilery_compiler.backend.devices import Device
from tilery_compiler.backend.target import CHECKED, Target, target_named, target_on
from tilery_compiler.settings import flag
from tilery_compiler.system import HOST

_OF_TARGET = (b"TILERY_TARGET", b"TRITON_INTERPRET", b"TILERY_CHECK")
#: Those that `as_options` reads.
_OF_OPTIONS = (
    *(b"TILERY_DEBUG", b"TRITON_DEBUG"),
    *(b"TRITON_DEFAULT_FP_FUSION", b"TRITON_FORCE_DISABLE_FP_FUSION", b"TRITON_F32_DEFAULT"),
)

_getenv = HOST.variable_reader()


def current_settings() -> tuple[object, ...]:
    """Changes whenever a variable does that changes the options."""
    return tuple(map(_getenv, _OF_OPTIONS))


def launch_target() -> str:
    """The current target, with the bounds checks that TILERY_CHECK=1 adds to compiled code."""
    return _launch_target(chosen.get(), *map(_getenv, _OF_TARGET))


def device_target(device: Device) -> Target:
    """For arrays on a device. Of the current target, only its wish for checks counts."""
    return target_on(device, launch_target().endswith(CHECKED) or flag("TILERY_CHECK"))


@lru_cache(maxsize=64)
def _launch_target(*_depends_on: object) -> str:
    name = current_target()
    return name + CHECKED if flag("TILERY_CHECK") and not target_named(name).checks else name
