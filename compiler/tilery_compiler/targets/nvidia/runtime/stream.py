"""Until its users ask `Device.stream`."""

from tilery_compiler.targets.nvidia.runtime.device import DEFAULT
from tilery_compiler.targets.nvidia.runtime.device import CudaStream as Stream

__all__ = ["DEFAULT", "Stream"]
