"""The interpreter on unoptimised IR, against padding, layouts, barriers and the PTX."""

import numpy as np
import pytest

from support.gpu import GPUS
from support.ir_text import arguments
from support.random_kernels import RandomKernel
from tilery_compiler.backend import Options
from tilery_compiler.driver import Compilation
from tilery_compiler.interpreter import Interpreter


def outcome(kernel, executable):
    values = kernel.arguments()
    executable.launch((1, 1, 1), arguments(*values))
    return np.concatenate(values[:3])


@pytest.mark.parametrize("seed", range(13))
def test_the_ptx_agrees(seed):
    kernel = RandomKernel(seed)
    options = Options(num_warps=(4, 8, 2)[seed % 3], num_ctas=2 if seed % 4 == 1 else 1)
    compilation = Compilation(GPUS[seed % len(GPUS)], {"tile": kernel.function}, options)
    expected = outcome(kernel, Interpreter(kernel.function))
    np.testing.assert_array_equal(outcome(kernel, compilation.executable), expected)
