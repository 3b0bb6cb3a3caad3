"""What the heuristics know about a processor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from tilery_compiler.targets.nvidia.runtime.device import Device


@dataclass(frozen=True, kw_only=True)
class DeviceProperties:
    """A CPU or a GPU. Sizes are in bytes, and what the other kind has is 0."""

    kind: Literal["cpu", "cuda"]
    #: The name under which tuning is kept, such as `znver3` or `sm_90`.
    model: str

    #: As many as a launch may use.
    cores: int = 0
    vector_bytes: int = 0
    #: The data caches nearest to one core.
    l1_bytes: int = 0
    l2_bytes: int = 0

    multiprocessors: int = 0
    #: Such as 90.
    capability: int = 0
    registers_per_multiprocessor: int = 0
    threads_per_multiprocessor: int = 0
    warp_size: int = 0
    #: The most that one program may have.
    shared_bytes: int = 0

    @staticmethod
    def of(target: str) -> DeviceProperties:
        """Those of this machine for `cpu` and `cuda`; of a typical one, if a model is named."""
        return _properties_of(target)


def _gpu(capability: int, multiprocessors: int, threads: int, shared: int) -> DeviceProperties:
    return DeviceProperties(
        kind="cuda",
        model=f"sm_{capability}",
        multiprocessors=multiprocessors,
        capability=capability,
        registers_per_multiprocessor=1 << 16,
        threads_per_multiprocessor=threads,
        warp_size=32,
        shared_bytes=shared,
    )


#: What a spec is fitted to as it is read, which is the same on every machine.
TYPICAL = {
    "cpu": DeviceProperties(
        kind="cpu",
        model="x86-64-v3",
        cores=8,
        vector_bytes=32,
        l1_bytes=32 << 10,
        l2_bytes=512 << 10,
    ),
    "cuda": _gpu(80, 108, 2048, 163 << 10),
}
#: Multiprocessors and their threads in the A100, RTX 3090, RTX 4090 and H100 SXM.
_BEST_KNOWN_GPUS = {80: (108, 2048), 86: (82, 1536), 89: (128, 1536), 90: (132, 2048)}


def properties_of_gpu(device: Device) -> DeviceProperties:
    """As the driver tells them: chips of one model differ, and MIG gives only a part of one."""
    named = _properties_of(device.target)
    threads = device.threads_per_multiprocessor
    return replace(
        named, multiprocessors=device.multiprocessors, threads_per_multiprocessor=threads
    )


@cache
def _properties_of(target: str) -> DeviceProperties:
    from tilery_compiler.checking import CHECKED
    from tilery_compiler.driver import backend_for

    target = target.removesuffix(CHECKED)
    if target == "cuda":
        from tilery_compiler.targets.nvidia.runtime.device import device_numbered

        return properties_of_gpu(device_numbered(0))
    backend: Any = backend_for("cpu" if target == "interpreter" else target)
    if chip := getattr(backend, "chip", None):
        count, threads = _BEST_KNOWN_GPUS[max(c for c in _BEST_KNOWN_GPUS if c <= chip.capability)]
        return _gpu(chip.capability, count, threads, chip.shared_bytes)
    typical = replace(TYPICAL["cpu"], vector_bytes=4 * backend.machine.lanes)
    if model := target.partition(":")[2]:
        return replace(typical, model=model)

    from tilery_compiler.targets.cpu.caches import host_caches
    from tilery_compiler.targets.cpu.runtime.pool import thread_count

    caches = host_caches()
    return replace(
        typical,
        model=backend.machine.processor.cpu,
        cores=thread_count(),
        l1_bytes=caches.nearest(1) or typical.l1_bytes,
        l2_bytes=caches.nearest(2) or typical.l2_bytes,
    )
