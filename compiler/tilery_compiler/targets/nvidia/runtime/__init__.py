"""Runs PTX on NVIDIA GPUs, through the driver API. It imports without a driver or cuda-python.

api.py          calls the driver, and turns every failure into an error
device.py       devices, their memory and their streams
executable.py   launches a kernel, which loaded.py loads; staging.py copies host arrays
native.py       launches it from native code
tensor_maps.py  descriptors for TMA
"""
