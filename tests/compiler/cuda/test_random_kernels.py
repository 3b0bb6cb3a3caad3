"""The interpreter on unoptimised IR, against padding, layouts, barriers and the PTX."""

from dataclasses import replace

import numpy as np
import pytest

from support.gpu import GPUS, aligned
from support.ir_text import arguments
from support.random_kernels import RandomKernel
from tilery_compiler.backend import Options
from tilery_compiler.driver import Compilation
from tilery_compiler.interpreter import Interpreter
from tilery_compiler.ir.core import Promise


class AlignedKernel(RandomKernel):
    """With what vectors, narrow indices and pipelines need: promises, and loads that pad with 0."""

    def statements(self, count):
        if not self.depth:
            self.sides = [self.rng.choice([8, 16, 32]), self.rng.choice([16, 32, 64])]
            self.numbers[1:] = 48, 16 * self.rng.randrange(6), 2**31 - 32
            promises, sizes = self.function.promises, Promise(16, 0, 2**31 - 1)
            promises.update(zip(self.scalars, [Promise(1, 1, 1), *[sizes] * 3], strict=True))
            promises[self.x] = replace(promises[self.x], multiple_of=16)
            self.values += self.loop()
        super().statements(count)

    def arguments(self):
        x, y, *others = super().arguments()
        both = aligned(np.concatenate([x, y[-3:]]))
        return [both[:-3], both[3:] if self.overlap else y, *others]

    def loop(self):
        results = super().loop()
        self.b.block.ops[-1].attrs["stages"] = self.rng.choice([2, 3, 4])
        return results

    def load(self, shape=None, **_):
        return super().load(shape, padded=True)


def outcome(kernel, executable):
    values = kernel.arguments()
    executable.launch((1, 1, 1), arguments(*values))
    return np.concatenate(values[:3])


@pytest.mark.parametrize("seed", range(13))
def test_the_ptx_agrees(seed):
    kernel = (RandomKernel if seed < 7 else AlignedKernel)(seed)
    options = Options(num_warps=(4, 8, 2)[seed % 3], num_ctas=2 if seed % 4 == 1 else 1)
    compilation = Compilation(GPUS[seed % len(GPUS)], {"tile": kernel.function}, options)
    expected = outcome(kernel, Interpreter(kernel.function))
    np.testing.assert_array_equal(outcome(kernel, compilation.executable), expected)
