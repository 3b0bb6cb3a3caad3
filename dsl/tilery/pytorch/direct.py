"""A backward pass that PyTorch need not see. All that alike calls share is worked out once."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import torch

from tilery.pytorch.gradients import AutogradRule, Kept
from tilery.runtime.pullbacks import summed_to

Tensors: TypeAlias = tuple[torch.Tensor | None, ...]


def picker(places: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """As `itemgetter`, but it gives a tuple for one place or none too."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class DirectPullback:
    """As `OperatorPullback`. `offered` has the tensors of one pass, in the order that all share."""

    def __init__(
        self,
        gradient: AutogradRule,
        kept: Kept,
        names: Sequence[str],
        needs: Sequence[bool],
        offered: Mapping[str, torch.Tensor | None],
    ) -> None:
        wanted = [name for name, is_needed in zip(names, needs, strict=True) if is_needed]
        self._op, self._recorded = gradient.direct((*wanted,))
        declared = gradient.backward_spec.signature.by_name
        outputs = list(gradient.backward_spec.signature.outputs)
        places = {name: outputs.index(gradient.output_for(name).name) for name in wanted}
        self._gradients = picker([places.get(name, len(outputs)) for name in names])
        self._shapes = [kept.shapes.get(name) for name in names]
        self._is_summed = True
        # Shortcuts know a name by its address.
        self._values = {sys.intern(name): value for name, value in kept.values.items()}
        self._taken = [
            (sys.intern(name), place)
            for place, (name, tensor) in enumerate(offered.items())
            if name in declared and declared[name].access != "out" and tensor is not None
        ]

    def repeat(self, tensors: Tensors) -> Tensors | None:
        """None unless native code has recorded such a call."""
        results = self._recorded.call(**self._named(tensors))
        return None if results is None else self._arranged(results)

    def run(self, tensors: Tensors) -> Tensors:
        return self._arranged(self._op.run_directly((), self._named(tensors)))

    def _named(self, tensors: Tensors) -> dict[str, Any]:
        named = self._values.copy()
        for name, place in self._taken:
            named[name] = tensors[place]
        return named

    def _arranged(self, results: Any) -> Tensors:
        found = self._gradients((*results, None) if type(results) is tuple else (results, None))
        if not self._is_summed:
            return found
        pairs = list(zip(found, self._shapes, strict=True))
        self._is_summed = any(x is not None and x.shape != shape for x, shape in pairs)
        return tuple(x if x is None or shape is None else summed_to(x, shape) for x, shape in pairs)
