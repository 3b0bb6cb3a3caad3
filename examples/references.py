"""What the example kernels compute, in NumPy."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


def gravity(position: Floats, mass: Floats, softening: float = 0.01) -> Floats:
    d = position[None, :] - position[:, None]
    strength = mass * (np.einsum("ijc,ijc->ij", d, d) + softening) ** -1.5
    pull: Floats = np.einsum("ij,ijc->ic", strength, d)
    return pull
