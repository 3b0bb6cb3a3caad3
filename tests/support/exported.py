"""Calls an exported function through ctypes, knowing only what its header says."""

import ctypes
import importlib.util
import os
import re
import subprocess
from pathlib import Path

import numpy as np

from support.systems import HAS_CC
from support.systems import needs_cc as needs_cc
from tilery_compiler.llvm import jit

STRICT = "-Wall -Wextra -Werror -pedantic"


def described(array):
    """The fields of an array's structure."""
    strides = [stride // array.itemsize for stride in array.strides]
    return [array.ctypes.data, 0, *array.shape, *strides]


def cuda_headers():
    """NVIDIA's own, which Triton ships."""
    return Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"


def _function(stem, name):
    shared = Path(f"{stem}.so").resolve()
    if Path(f"{stem}.c").exists():
        driver = Path(os.environ["LD_LIBRARY_PATH"].split(os.pathsep)[0], "libcuda.so.1")
        options = [*STRICT.split(), "-std=c11", "-isystem", cuda_headers(), "-shared", "-fPIC"]
        inputs = [f"{stem}.c", driver, "-lm", "-Wl,--no-undefined"]
        subprocess.run(["cc", *options, *inputs, "-o", shared], check=True)
        return getattr(ctypes.CDLL(shared), name)
    if HAS_CC:
        subprocess.run(["cc", "-shared", f"{stem}.o", "-pthread", "-lm", "-o", shared], check=True)
        return getattr(ctypes.CDLL(shared), name)
    library = jit.Library(Path(f"{stem}.o").read_bytes(), [name])
    function = ctypes.CFUNCTYPE(ctypes.c_int)(library[name])
    function.library = library
    return function


def link(stem):
    """Gives a function of the C function's parameters, by name, which returns the status's name.

    An array may also be given as the list of its structure's fields, or as None. Code for a GPU
    is linked to the stand-in driver, whose failures stay numbers.
    """
    header = Path(f"{stem}.h").read_text(encoding="utf-8")
    function = _function(stem, re.search(r"^int (\w+)\($", header, re.M)[1])
    parameters = re.findall(r"^    (.*), /\* (\w+)", header, re.M)
    statuses = {int(n): name for name, n in re.findall(r"define TILERY_(\w+) (\d+)", header)}

    def argument(kind, value):
        if "struct" not in kind:
            return getattr(ctypes, f"c_{kind.removesuffix('_t')}")(value)
        fields = described(value) if isinstance(value, np.ndarray) else value
        return fields and (ctypes.c_int64 * len(fields))(*fields)

    def call(threads=0, stream=0, **values):
        arguments = [argument(kind, values[name]) for kind, name in parameters]
        status = function(*arguments, ctypes.c_void_p(stream) if "CUstream" in header else threads)
        return status if status < 0 else statuses[status].removeprefix("ERROR_")

    return call
