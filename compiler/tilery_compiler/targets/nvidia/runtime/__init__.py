"""Runs PTX on NVIDIA GPUs, through the driver API. It imports without a driver or cuda-python.

api.py          calls the driver, and turns every failure into an error
device.py       devices, their memory and their streams
executable.py   loads and launches a kernel; staging.py copies host arrays over and back
tensor_maps.py  descriptors for the copy engine
"""
