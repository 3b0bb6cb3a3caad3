"""Tensor maps: the 128 bytes that tell TMA about an array and the boxes cut from it.

A manifest holds a `Recipe` for each, which a launch completes with its arguments:

    {"base": 0, "sizes": ["3", "2"], "strides": ["4"], "box": [64, 128], "swizzle": 128}

Axes go from the innermost, whose stride is 1 and is left out. `base` is the place of a pointer
parameter. A size or a stride counts elements: it is a number, or as text a parameter's place.
No map can be empty, so a size below 1 becomes 1: the kernel must then stay outside the array.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict, cast

from tilery_compiler.backend import Argument, BoundedPointer
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import DTYPES, DType, Shape

MAP_BYTES, MAP_ALIGNMENT = 128, 64
#: NVIDIA's notes on driver 595.71: on Blackwell, a small array's map may wrongly have bit 85 set,
#: and then faults now and again. Their advice is to clear it.
BLACKWELL, SMALL_BYTES, WRONG_BIT = (10, 11, 12), 128 << 10, 85
#: Other types are only ever copied, as unsigned numbers of their size.
_TYPES = {
    "f16": "FLOAT16",
    "bf16": "BFLOAT16",
    "f32": "FLOAT32",
    "f64": "FLOAT64",
    "i32": "INT32",
    "i64": "INT64",
}


class _Choices(TypedDict, total=False):
    swizzle: int
    pads_with_nan: bool


class Recipe(_Choices):
    base: int
    sizes: list[int | str]
    strides: list[int | str]
    box: list[int]


@dataclass(frozen=True)
class MapAttribute:
    """A recipe as an attribute in the IR, whose text has it as JSON."""

    recipe: Recipe

    def __str__(self) -> str:
        return json.dumps(self.recipe)

    @classmethod
    def parse(cls, text: str, shape: Shape) -> MapAttribute:
        """Raises ValueError. Its values are checked with the manifest that it goes into."""
        recipe = json.loads(text)
        if not (isinstance(recipe, dict) and Recipe.__required_keys__ <= recipe.keys()):
            raise ValueError(text)
        return cls(cast(Recipe, recipe))


def suits(recipe: Recipe, parameters: Sequence[str]) -> bool:
    """Whether the arguments of a kernel with parameters of these types can complete it."""
    types = {str(place): name for place, name in enumerate(parameters)}
    places = [term for term in (*recipe["sizes"], *recipe["strides"]) if isinstance(term, str)]
    return (
        types.get(str(recipe["base"]), "").startswith("*")
        and all(types.get(place, "").startswith(("i", "u")) for place in places)
        and len(recipe["sizes"]) == len(recipe["box"]) == len(recipe["strides"]) + 1
        and recipe.get("swizzle", 0) in (0, 32, 64, 128)
    )


def driver_names(element: DType, swizzle: int, pads_with_nan: bool) -> tuple[str, str, str]:
    """The members of the driver's enumerations that stand for these three."""
    return (
        f"CU_TENSOR_MAP_DATA_TYPE_{_TYPES.get(element.name, f'UINT{8 * element.size}')}",
        f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}",
        f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{'NAN_REQUEST_ZERO_FMA' if pads_with_nan else 'NONE'}",
    )


class TensorMap(NamedTuple):
    address: int
    element: DType
    sizes: tuple[int, ...]
    #: In bytes, from the second axis on.
    strides: tuple[int, ...]
    box: tuple[int, ...]
    #: The bytes of a swizzled row: 32, 64 or 128, or else 0.
    swizzle: int = 0
    #: Whether elements outside the array are read as NaN, and not as 0.
    pads_with_nan: bool = False

    @classmethod
    def from_recipe(
        cls, recipe: Recipe, parameters: Sequence[str], arguments: Sequence[Argument]
    ) -> TensorMap:
        def number(term: int | str) -> int:
            value = arguments[int(term)] if isinstance(term, str) else term
            assert not isinstance(value, BoundedPointer)
            return int(value)

        base = arguments[recipe["base"]]
        assert isinstance(base, BoundedPointer)
        element = DTYPES[parameters[recipe["base"]].removeprefix("*")]
        made = cls(
            base.address,
            element,
            tuple(max(1, number(size)) for size in recipe["sizes"]),
            tuple(number(stride) * element.size for stride in recipe["strides"]),
            tuple(recipe["box"]),
            recipe.get("swizzle", 0),
            recipe.get("pads_with_nan", False),
        )
        if reason := made.flaw():
            message = f"argument {recipe['base'] + 1} cannot have a tensor descriptor: {reason}"
            raise CallError("tensor-descriptor", message)
        return made

    def flaw(self) -> str | None:
        """Which of the driver's rules it breaks, if any."""
        row = self.box[0] * self.element.size
        rules = {
            "it needs 1 to 5 axes": 1 <= len(self.sizes) <= 5,
            "its address is not a multiple of 16": self.address % 16 == 0,
            "its sizes must be from 1 to 2**32": all(1 <= size <= 2**32 for size in self.sizes),
            "its strides must be multiples of 16 bytes, from 0 and below 2**40": all(
                stride % 16 == 0 and 0 <= stride < 2**40 for stride in self.strides
            ),
            "a box has 1 to 256 elements along each axis": all(1 <= n <= 256 for n in self.box),
            "the rows of a box must be multiples of 16 bytes": row % 16 == 0,
            "the rows of a box are wider than its swizzle": row <= (self.swizzle or row),
            "only floats can be padded with NaN": not self.pads_with_nan
            or (self.element.is_float and self.element.size > 1),
        }
        return next((reason for reason, holds in rules.items() if not holds), None)
