"""Reads the arrays that commands are given, and writes their results."""

from __future__ import annotations

import re
from io import BufferedReader, BytesIO
from pathlib import Path

import numpy as np

from tilery.files import reason, replacing
from tilery.tools.reference import widened
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import BF16, F8E5M2, F16, Array, DType


def load_array(path: Path, dtype: DType | None) -> Array:
    """A `.npy` file, converted to `dtype` if one is given."""
    try:
        with path.open("rb") as file:
            array = _read(file)
    except OSError as error:
        raise CallError("unreadable-file", f"cannot read `{path}`: {reason(error)}") from None
    except Exception as error:  # A damaged header can raise whatever parsing Python can.
        message = f"`{path}` is not a .npy file of numbers: {error}"
        raise CallError("unreadable-file", message, help="write it with `numpy.save`") from None
    if array.dtype.kind == "V" and array.dtype.names is None:
        # NumPy saves the types of ml_dtypes as bare bytes.
        if dtype is None or dtype.numpy.isbuiltin == 1 or dtype.size != array.itemsize:
            message = f"`{path}` does not say what type its {array.itemsize}-byte elements have"
            raise CallError("argument-dtype", message, help=f"name it, as in `T={BF16}`")
        return array.view(dtype.numpy)
    if dtype is None or array.dtype.kind not in "biuf":
        return array
    if (result := converted(array, dtype)) is None:
        raise CallError("argument-range", f"`{path}` holds values that {dtype} cannot")
    return result


def converted(array: Array, dtype: DType) -> Array | None:
    """None if more than rounding would change it."""
    if widened(array).dtype.kind not in "biuf":
        return None
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy)
    is_kept = np.isfinite(result) == np.isfinite(array) if dtype.is_float else result == array
    return result if is_kept.all() else None


def _read(file: BufferedReader) -> Array:
    """NumPy saves e5m2 under a name that it cannot read."""
    if not re.match(rb"(?s).{10,12}\{'descr': '[<>|]f1'", file.peek()):
        return np.lib.format.read_array(file, allow_pickle=False)
    as_bytes = BytesIO(file.read().replace(b"f1'", b"u1'", 1))
    return np.lib.format.read_array(as_bytes, allow_pickle=False).view(F8E5M2.numpy)


def save_array(path: Path, array: Array) -> None:
    """bf16 and fp8 are saved as f32, since `.npy` has no name for them."""
    with replacing(path) as file:
        np.save(file, array if array.dtype == F16.numpy else widened(array))
