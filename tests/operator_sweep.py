"""Compares the back end `tilery` with eager PyTorch, on PyTorch's own database of operators.

    python tests/operator_sweep.py                  # every operator, in a random order
    python tests/operator_sweep.py --seconds 60 --dtype bfloat16 --dynamic
    python tests/operator_sweep.py cumsum nn.functional.gelu --gradients

It needs `expecttest`. A sample that eager PyTorch refuses is passed over.
"""

import argparse
import logging
import math
import random
import time
import warnings
from collections import Counter
from itertools import takewhile

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tilery import CompiledKernel
from tilery.inductor import compile_graph

#: Their results are random, or are memory that nothing has written.
UNDEFINED = ("rand", "empty", "dropout", "bernoulli", "multinomial", "normal", "uniform", "cauchy")
UNDEFINED += ("exponential", "geometric", "rrelu", "fractional_max_pool", "_lowrank", "resize")
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 2e-4}


def results(function, sample, gradients):
    def own(x):
        return x.detach().clone().requires_grad_(x.requires_grad)

    arguments = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree_map_only(torch.Tensor, own, arguments)
    found = tree_leaves(function(*args, **kwargs))
    outputs, inputs = (
        [x for x in tree_leaves(values) if getattr(x, "requires_grad", False)]
        for values in (found, (args, kwargs))
    )
    if gradients and outputs:
        weights = [torch.linspace(0.5, 1.5, y.numel()).view(y.shape).to(y.dtype) for y in outputs]
        found += torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
    return found


def verdict(op, sample, options):
    def function(*args, **kwargs):
        return op.op(*args, **kwargs)

    try:
        expected = results(function, sample, options.gradients)
    except Exception:
        return "passed over"
    torch.compiler.reset()
    launches = []
    CompiledKernel.launch_enter_hook = launches.append
    settings = {"dynamic": options.dynamic, "options": {"products": "tilery"}}
    compiled = torch.compile(function, backend=compile_graph, **settings)
    try:
        found = results(compiled, sample, options.gradients)
        for got, wanted in zip(found, expected, strict=True):
            tolerance = TOLERANCES.get(getattr(wanted, "dtype", None))
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    except Exception as error:
        print(f"{op.full_name}: {sample.summary()}\n    {' '.join(str(error).split())[:300]}")
        return "failed"
    return "agreed" if launches else "agreed, but launched nothing of Tilery's"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=math.inf, help="when to stop")
    parser.add_argument("--samples", type=int, default=2, help="for each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--gradients", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.basicConfig(format="%(message).400s")

    dtype, chance = getattr(torch, options.dtype), random.Random(options.seed)
    ops = [op for op in op_db if op.supports_dtype(dtype, "cpu")]
    ops = [op for op in ops if not any(word in op.name for word in UNDEFINED)]
    ops = [op for op in ops if op.name in options.names or not options.names]
    counts, stop = Counter(), time.monotonic() + options.seconds
    for op in takewhile(lambda _: time.monotonic() < stop, chance.sample(ops, len(ops))):
        needs_gradient = options.gradients and op.supports_autograd
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=needs_gradient))
        for sample in chance.sample(samples, min(options.samples, len(samples))):
            counts[verdict(op, sample, options)] += 1
    print("; ".join(f"{count} {word}" for word, count in counts.items()))
    raise SystemExit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
