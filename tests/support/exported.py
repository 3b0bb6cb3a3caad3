"""Calls an exported object file through ctypes, knowing only what its header says."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def described(array):
    """The fields of an array's structure."""
    strides = [stride // array.itemsize for stride in array.strides]
    return [array.ctypes.data, 0, *array.shape, *strides]


def link(stem):
    """Gives a function of the C function's parameters, by name, which returns the status's name.

    An array may also be given as the list of its structure's fields, or as None.
    """
    header, shared = Path(f"{stem}.h").read_text(encoding="utf-8"), Path(f"{stem}.so").resolve()
    subprocess.run(["cc", "-shared", f"{stem}.o", "-pthread", "-lm", "-o", shared], check=True)
    function = getattr(ctypes.CDLL(shared), re.search(r"^int (\w+)\($", header, re.M)[1])
    parameters = re.findall(r"^    (.*), /\* (\w+)", header, re.M)
    statuses = {int(n): name for name, n in re.findall(r"define TILERY_(\w+) (\d+)", header)}

    def argument(kind, value):
        if "struct" not in kind:
            return getattr(ctypes, f"c_{kind.removesuffix('_t')}")(value)
        fields = described(value) if isinstance(value, np.ndarray) else value
        return fields and (ctypes.c_int64 * len(fields))(*fields)

    def call(threads=0, **values):
        arguments = [argument(kind, values[name]) for kind, name in parameters]
        return statuses[function(*arguments, threads)].removeprefix("ERROR_")

    return call
