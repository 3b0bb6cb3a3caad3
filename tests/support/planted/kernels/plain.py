"""References and inputs for the kernels that bugs are planted in."""

from itertools import pairwise

import numpy as np


def axpy(x, y, alpha):
    return alpha * x + y


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def standardise(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-3)


def sum_of_squares(x):
    return np.square(x, dtype=np.float64).sum()


def softplus(x):
    return np.logaddexp(x, 0)


def segment_sums(starts, x):
    return np.array([x[begin:end].sum() for begin, end in pairwise(starts)])


def segments(rng, M, N):
    return {"starts": np.sort(rng.integers(0, N + 1, M + 1))}


def double(x):
    return 2 * x


def row_sums(x):
    return x.sum(-1, dtype=np.float64)


def row_max(x):
    return x.max(-1)


def square(x):
    return x * x
