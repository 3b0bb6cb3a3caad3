"""What differs between generations of NVIDIA GPUs."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm.emitter import Features
from tilery_compiler.llvm.jit import Processor

#: By compute capability: the oldest PTX that has it, and the most shared memory for one program.
_KNOWN = {80: (70, 163 << 10), 86: (71, 99 << 10), 89: (78, 99 << 10), 90: (78, 227 << 10)}
MODELS = tuple(f"sm_{capability}" for capability in _KNOWN)


@dataclass(frozen=True)
class Chip:
    #: That of the GPU. One that we do not know runs the PTX of the newest one before it.
    capability: int

    features = Features(fma=True, rounding=True, half=True, ldexp=False, bfloat=True)

    @property
    def _known(self) -> int:
        return max(known for known in _KNOWN if known <= self.capability)

    @property
    def processor(self) -> Processor:
        version, _ = _KNOWN[self._known]
        return Processor("nvptx64-nvidia-cuda", f"sm_{self._known}", f"+ptx{version}")

    @property
    def shared_bytes(self) -> int:
        return _KNOWN[self._known][1]


def chip_for(model: str) -> Chip:
    """The chip with a name such as `sm_80`."""
    found = re.fullmatch(r"sm_([0-9]{2,3})a?", model)
    if found is None or int(found[1]) < min(_KNOWN):
        hint = f"the models are {', '.join(MODELS)} and later ones"
        raise CallError("unknown-target", f"there is no code for the GPU `{model}`", help=hint)
    return Chip(int(found[1]))
