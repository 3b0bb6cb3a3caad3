"""An op's parameters as PyTorch's dispatcher takes them.

    gelu(Tensor x, Scalar? APPROXIMATE=None, str others="") -> (Tensor)

None leaves a number to the spec. `others` is a JSON object, for the keywords that have no place of
their own and the values that are not numbers.
"""

from __future__ import annotations

import json
import keyword
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from tilery.arrays.values import as_constant
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.plan.options import stream_handle
from tilery.specfile.model import Spec

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OTHERS = "others"
#: Keys within `others`. No parameter can have such a name. Saved graphs hold them.
_DTYPE, _COMPLEMENTED = "element type", "disguised numbers"


class Schema:
    """`passed` names the `out` arrays that the caller gives."""

    def __init__(self, spec: Spec, passed: Collection[str]) -> None:
        signature, parameters = spec.signature, spec.signature.parameters
        self._keywords = spec.keywords
        outputs = signature.outputs.values()
        self.returned = [p.name for p in outputs if not (p.name in passed or p.optional)]
        # A signature does not say whether a raw pointer is written.
        changed = [p.name for p in parameters if p.access == "inout" or p.kind == "pointer"]
        self.mutated = [*changed, *passed]
        inputs = [p for p in parameters if p.is_array and p.access != "out"]
        self.required = [p.name for p in inputs if not p.optional] + list(passed)
        self.arrays = [p.name for p in inputs] + list(passed)
        self.names = [
            *spec.positional,
            *passed,
            *(name for name in signature.sizes if name not in implied_by_arrays(spec)),
            *(p.name for p in parameters if p.kind == "const"),
        ]

    def __str__(self) -> str:
        last_required = max(map(self.names.index, self.required), default=-1)
        declared = [
            f"{self._type(name)} {self.spelling(name)}" + "=None" * (place > last_required)
            for place, name in enumerate(self.names)
        ]
        arguments = ", ".join([*declared, f'str {_OTHERS}=""'])
        return f"({arguments}) -> ({', '.join('Tensor' for _ in self.returned)})"

    def spelling(self, name: str) -> str:
        """Graphs are printed as Python, and PyTorch takes only some names."""
        is_taken = keyword.iskeyword(name) or name in ("self", _OTHERS) or name.startswith("_")
        return f"argument{self.names.index(name)}" if is_taken or not name.isascii() else name

    def _type(self, name: str) -> str:
        if name not in self.arrays:
            return "Scalar?"
        alias = f"(a{self.mutated.index(name)}!)" if name in self.mutated else ""
        return f"Tensor{alias}" + "?" * (name not in self.required)

    def pack(self, named: Mapping[str, Any]) -> list[Any]:
        placed: dict[str, Any] = dict.fromkeys(self.names)
        others: dict[str, Any] = {}
        for name, value in named.items():
            if self.mutated and name in placed and isinstance(value, torch.SymInt):
                placed[name] = complemented(value)
                others.setdefault(_COMPLEMENTED, []).append(name)
            elif name in self.arrays or (name in placed and _fits_scalar(value)):
                placed[name] = value
            elif name == "stream" and name not in self._keywords and value is not None:
                others[name] = stream_handle(specialized(value))
            else:
                others[name] = as_constant(name, specialized(value))
        text = json.dumps(others, default=lambda dtype: {_DTYPE: dtype.name}) if others else ""
        return [*placed.values(), text]

    def unpack(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher leaves out defaults at the end."""
        named = {n: v for n, v in zip(self.names, arguments, strict=False) if v is not None}
        if len(arguments) > len(self.names) and arguments[-1]:
            named |= json.loads(arguments[-1], object_hook=_decoded)
            named |= {name: complemented(named[name]) for name in named.pop(_COMPLEMENTED, ())}
        return named


def implied_by_arrays(spec: Spec) -> set[str]:
    """The sizes and types that the arrays of every call give."""
    required = (p for p in spec.signature.arrays if p.access != "out" and not p.optional)
    return {name for parameter in required for name in parameter.names}


def _decoded(entries: dict[str, Any]) -> Any:
    return DTYPES_BY_NAME[entries[_DTYPE]] if _DTYPE in entries else entries


def complemented(number: Any) -> Any:
    """`~number`, which symbols lack. A graph passes it in place of the number.

    Inductor fails to copy a written tensor whose size is also an argument of the operator.
    """
    return -1 - number


def _fits_scalar(value: object) -> bool:
    """Whether the dispatcher hands it on as it is."""
    if type(value) is int:
        return -(2**63) <= value < 2**63
    return type(value) in (bool, float, *SYMBOLS)


def specialized(value: Any) -> Any:
    """A symbol's present value. The graph then holds for that value alone."""
    for symbol, plain in zip(SYMBOLS, (int, float, bool), strict=True):
        if isinstance(value, symbol):
            return plain(value)
    return value
