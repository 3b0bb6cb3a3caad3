"""How element types are spelt in `.tile` files and specs."""

from __future__ import annotations

from tilery_compiler.ir.types import DTYPES, F8E4M3, F8E5M2, DType

#: Our short names, then NumPy's and Triton's.
DTYPES_BY_NAME: dict[str, DType] = {
    **DTYPES,
    **{dtype.numpy_name: dtype for dtype in DTYPES.values()},
    "int1": DTYPES["bool"],
    "float8e4nv": F8E4M3,
    "float8e5": F8E5M2,
}
