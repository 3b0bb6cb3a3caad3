"""Until its users import `tilery_compiler.backend.target`."""

from tilery_compiler.backend.devices import Device
from tilery_compiler.backend.target import TYPICAL, DeviceProperties, target_on

__all__ = ["TYPICAL", "DeviceProperties", "properties_of_gpu"]


def properties_of_gpu(device: Device) -> DeviceProperties:
    return target_on(device).properties
