"""What differs between generations of NVIDIA GPUs."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm.features import Features
from tilery_compiler.llvm.jit import Processor

#: By compute capability: the oldest PTX that has all that we use of it.
_PTX_VERSIONS = {80: 70, 86: 71, 89: 78, 90: 80}
#: Comes before a user's PTX, which gets the newest version that we otherwise ask of a driver.
USERS_ASSEMBLY = "// inline_asm_elementwise"
#: Instructions that came later than their chip.
_PTX_VERSIONS_FOR = {r"\b(atom|red)\.\S*\.v\d": 81, r"\.(e4m3|e5m2)": 84, USERS_ASSEMBLY: 84}
_PTX_VERSION_WITHIN_BLOCK = 86
#: The most shared memory for one program, from each capability on.
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 120: 99}
#: The most blocks on one multiprocessor, from each capability on.
_RESIDENT_BLOCKS = {80: 32, 86: 16, 89: 24, 90: 32, 120: 24}
MODELS = tuple(f"sm_{capability}" for capability in _PTX_VERSIONS)


@dataclass(frozen=True)
class Chip:
    #: That of the GPU. One that we do not know runs the PTX of the newest one before it.
    capability: int

    features = Features(fma=True, rounding=True, half=True, ldexp=False, bfloat=True)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_stmatrix(self) -> bool:
        return self.capability >= 90

    @property
    def has_vector_atomics(self) -> bool:
        """Sums of floats, which include those of bf16."""
        return self.capability >= 90

    @property
    def copies_within_block(self) -> bool:
        """Whether TMA should say so. The older spelling becomes a system call on some of these."""
        return self.capability >= 100

    @property
    def has_warpgroups(self) -> bool:
        """`wgmma`, which later chips dropped."""
        return self.capability == 90

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB[max(each for each in _SHARED_KIB if each <= self.capability)] << 10

    @property
    def resident_blocks(self) -> int:
        return _RESIDENT_BLOCKS[max(each for each in _RESIDENT_BLOCKS if each <= self.capability)]

    def blocks_within(self, shared_bytes: int) -> int:
        """How many a multiprocessor's shared memory holds. The driver adds 1 KiB to each."""
        return (self.shared_bytes + 1024) // (shared_bytes + 1024)

    def cluster(self, wanted: int) -> int:
        """The blocks of a program. Older chips run it in one."""
        return wanted if self.capability >= 90 else 1

    def processor(self, module: str) -> Processor:
        """Drivers refuse PTX that is newer than they are, so it is no newer than it must be."""
        known = max(each for each in _PTX_VERSIONS if each <= self.capability)
        own = "\n".join(set(re.findall(r'asm (?:sideeffect )?"([^"]*)"', module)))
        needed = [version for text, version in _PTX_VERSIONS_FOR.items() if re.search(text, own)]
        version = max([_PTX_VERSIONS[known], *needed])
        version = _PTX_VERSION_WITHIN_BLOCK if self.copies_within_block else version
        name = f"sm_{known}{'a' * self.has_warpgroups}"
        return Processor("nvptx64-nvidia-cuda", name, f"+ptx{version}")


def chip_for(model: str) -> Chip:
    """The chip with a name such as `sm_80`."""
    found = re.fullmatch(r"sm_([0-9]{2,3})a?", model)
    if found is None or int(found[1]) < min(_PTX_VERSIONS):
        hint = f"the models are {', '.join(MODELS)} and later ones"
        raise CallError("unknown-target", f"there is no code for the GPU `{model}`", help=hint)
    return Chip(int(found[1]))
