"""Under `torch.autocast`, a declared op gets arrays of mixed float types, and promotes them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch

from tilery.specfile.model import Spec


def _is_cast(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.device.type != "meta" and torch.is_autocast_enabled(value.device.type)


def promoted(spec: Spec, named: Mapping[str, Any]) -> dict[str, Any]:
    """Inputs that share a type variable meet in the widest, and others take their declared type."""
    groups: dict[Any, list[str]] = {}
    for parameter in spec.signature.parameters:
        value = named.get(parameter.name)
        if parameter.access == "in" and _is_cast(value):
            groups.setdefault(parameter.element, []).append(parameter.name)
    result = dict(named)
    for element, names in groups.items():
        dtype = reduce(torch.promote_types, (named[name].dtype for name in names))
        allowed = [getattr(torch, x.numpy.name) for x in spec.types_of(element) if x.is_float]
        if dtype not in allowed and torch.float32 in allowed and dtype.itemsize < 4:
            dtype = torch.float32
        result |= {name: named[name].to(dtype) for name in names}
    return result
