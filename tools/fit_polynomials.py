"""Derives the constants of the math functions, and rewrites the modules that hold them.

    python tools/fit_polynomials.py

A fit is weighted least squares on Chebyshev nodes, which comes close to minimax. Coefficients are
rounded one at a time, lowest first, and the rest are fitted again to make up for it.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mpmath import mp

mp.prec = 400
ROOT = Path(__file__).parent.parent
PRECISION = {32: 24, 64: 53}
NODES = 96


class Fit(NamedTuple):
    doc: str
    function: Callable
    #: How much an error in the polynomial counts at a point.
    weight: Callable
    #: For each width of float: the interval's ends and the number of coefficients.
    sizes: dict[int, tuple[float, float, int]]


def both(low, high, terms32, terms64):
    return {32: (low, high, terms32), 64: (low, high, terms64)}


def of_square(function):
    return lambda s: function(mp.sqrt(s))


COMPILER_FITS = {
    "EXP": Fit(
        "exp(r) = 1 + r + r^2 P(r), for |r| <= ln(2) / 2.",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.exp(r),
        both(-0.3467, 0.3467, 5, 10),
    ),
    "EXP2": Fit(
        "2^r = 1 + r P(r), for |r| <= 1 / 2.",
        lambda r: (2**r - 1) / r,
        lambda r: r / 2**r,
        both(-0.5, 0.5, 6, 11),
    ),
    "LOG": Fit(
        "log(1 + f) = f + f^2 P(f), for 1 + f from sqrt(1 / 2) to sqrt(2).",
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / mp.log1p(f),
        both(-0.2929, 0.4143, 9, 21),
    ),
    "SIN": Fit(
        "sin(r) = r + r^3 P(r^2), for |r| a little beyond pi / 4.",
        of_square(lambda r: (mp.sin(r) - r) / r**3),
        lambda s: s,
        both(0, 0.83**2, 3, 6),
    ),
    "COS": Fit(
        "cos(r) = 1 + r^2 P(r^2), for the same r.",
        of_square(lambda r: (mp.cos(r) - 1) / r**2),
        lambda s: s,
        both(0, 0.83**2, 4, 7),
    ),
    "ERF": Fit(
        "erf(x) = x + x P(x^2), for |x| <= 1.",
        of_square(lambda x: mp.erf(x) / x - 1),
        lambda s: 1,
        both(0, 1, 7, 13),
    ),
    "ERF_TAIL": Fit(
        "erf(1 + t) = 1 - 2^P(t), up to where it rounds to 1: t = 3 in f32 and 5 in f64.",
        lambda t: mp.log(mp.erfc(1 + t), 2),
        lambda t: mp.erfc(1 + t),
        {32: (0, 3, 7), 64: (0, 5, 18)},
    ),
}


def odd(name, function, end, terms32, terms64):
    """The fit of a function that is close to x."""
    return Fit(
        f"{name}(x) = x + x^3 P(x^2), for |x| <= {end}.",
        of_square(lambda x: (function(x) - x) / x**3),
        of_square(lambda x: x**3 / function(x)),
        both(0, end**2, terms32, terms64),
    )


def relative(doc, function, sizes):
    function = cache(function)
    return Fit(doc, function, lambda x: 1 / function(x), sizes)


def scaled_erfc(t):
    x = 4 * (1 + t) / (1 - t)
    return (x + 0.5) * mp.exp(x**2) * mp.erfc(x)


def inverse_erfc_ratio(u):
    w = mp.exp(u + 1.5)
    return mp.findroot(lambda x: mp.log(mp.erfc(x)) + w**2, w) / w


def absolute(doc, function, low, high, terms):
    return Fit(doc, function, lambda _: 1, {64: (low, high, terms)})


def wave(order, part):
    def amplitude(t):
        x = 8 / (t + 1)
        phase = x - (2 * order + 1) * mp.pi / 4
        return getattr(mp.hankel1(order, x) * mp.expj(-phase) * mp.sqrt(x / 2), part)

    doc = f"The {part} part of sqrt(x / 2) H{order}(x) over its wave = P(8 / x - 1), for x >= 4."
    return absolute(doc, amplitude, -1, 1, 24)


def regular_part(order):
    """What is left of Y without its logarithm and its pole."""

    def function(x):
        singular = 2 / mp.pi * (mp.log(x) * mp.besselj(order, x) - order / x)
        return (mp.bessely(order, x) - singular) / x**order

    return of_square(function)


def growth(order):
    def function(t):
        x = 16 / (t + 1)
        return mp.besseli(order, x) * mp.sqrt(x) / mp.exp(x)

    doc = f"I{order}(x) = exp(x) P(16 / x - 1) / sqrt(x), for x >= 8."
    return relative(doc, function, both(-1, 1, 7, 24))


LIBDEVICE_FITS = {
    "TANH": odd("tanh", mp.tanh, 0.625, 5, 11),
    "SINH": odd("sinh", mp.sinh, 1, 4, 7),
    "ATAN": odd("atan", mp.atan, 1, 9, 20),
    "ASIN": odd("asin", mp.asin, 0.5, 5, 12),
    "EXPM1": Fit(
        "expm1(x) = x + x^2 P(x), for |x| <= 0.75.",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        both(-0.75, 0.75, 7, 13),
    ),
    "SINPI": Fit(
        "sin(pi r) = 3 r + r P(r^2), for |r| <= 1 / 4.",
        of_square(lambda r: mp.sinpi(r) / r - 3),
        lambda s: 1 / 3,
        both(0, 1 / 16, 5, 8),
    ),
    "COSPI": Fit(
        "cos(pi r) = 1 + r^2 P(r^2), for the same r.",
        of_square(lambda r: (mp.cospi(r) - 1) / r**2),
        lambda s: s,
        both(0, 1 / 16, 4, 7),
    ),
    "ERFCX": relative(
        "exp(x^2) erfc(x) = P((x - 4) / (x + 4)) / (x + 1 / 2), for x >= 0.",
        scaled_erfc,
        both(-1, 1, 12, 25),
    ),
    "ERFINV": relative(
        "erfinv(x) = x P(x^2), for |x| <= 1 / 2.",
        of_square(lambda x: mp.erfinv(x) / x),
        both(0, 0.25, 6, 14),
    ),
    "ERFCINV": relative(
        "erfcinv(exp(-w^2)) = w P(log(w) - 3 / 2), for exp(-w^2) from the least float to 1 / 2.",
        inverse_erfc_ratio,
        {32: (-1.69, 0.82, 13), 64: (-1.69, 1.81, 35)},
    ),
    "LGAMMA": relative(
        "lgamma(x) = (x - 1) (x - 2) P(x - 3 / 2), for |x - 3 / 2| <= 3 / 4.",
        lambda t: mp.loggamma(t + 1.5) / (t**2 - 0.25),
        both(-0.75, 0.75, 12, 28),
    ),
    "J0": absolute(
        "J0(x) = 1 + x^2 P(x^2), for |x| <= 4.",
        of_square(lambda x: (mp.besselj(0, x) - 1) / x**2),
        0,
        16,
        12,
    ),
    "J1": absolute("J1(x) = x P(x^2).", of_square(lambda x: mp.besselj(1, x) / x), 0, 16, 13),
    "Y0": absolute("Y0(x) = 2 / pi log(x) J0(x) + P(x^2).", regular_part(0), 0, 16, 13),
    "Y1": absolute("Y1(x) = 2 / pi (log(x) J1(x) - 1 / x) + x P(x^2).", regular_part(1), 0, 16, 13),
    "WAVE_P0": wave(0, "real"),
    "WAVE_Q0": wave(0, "imag"),
    "WAVE_P1": wave(1, "real"),
    "WAVE_Q1": wave(1, "imag"),
    "I0": relative(
        "I0(x) = 1 + x^2 P(x^2), for |x| <= 8.",
        of_square(lambda x: (mp.besseli(0, x) - 1) / x**2),
        both(0, 64, 10, 16),
    ),
    "I1": relative(
        "I1(x) = x P(x^2).", of_square(lambda x: mp.besseli(1, x) / x), both(0, 64, 10, 16)
    ),
    "I0_FAR": growth(0),
    "I1_FAR": growth(1),
}


def rounded(number, bits):
    with mp.workprec(bits):
        return float(+number)


def coefficients(fit, width):
    low, high, terms = fit.sizes[width]
    nodes = [low + (high - low) * mp.sinpi((i + 0.5) / (2 * NODES)) ** 2 for i in range(NODES)]
    weights = [fit.weight(x) for x in nodes]
    basis = mp.matrix(
        [[w * x**k for k in range(terms)] for w, x in zip(weights, nodes, strict=True)]
    )
    left = mp.matrix([w * fit.function(x) for w, x in zip(weights, nodes, strict=True)])
    gram, found = basis.T * basis, []
    for k in range(terms):
        best = mp.lu_solve(gram[k:, k:], basis[:, k:].T * left)
        found.append(rounded(best[0], PRECISION[width]))
        left -= basis[:, k] * found[-1]
    return tuple(found), mp.norm(left, mp.inf) * 2 ** PRECISION[width]


def tables(fits):
    for name, fit in fits.items():
        results = {width: coefficients(fit, width) for width in fit.sizes}
        errors = {width: mp.nstr(error, 2) for width, (_, error) in results.items()}
        print(f"{name}: weighted errors in ulp are {errors}")
        yield f"#: {fit.doc}"
        yield f"{name} = { {width: found for width, (found, _) in results.items()} }"


def pieces(number, *widths):
    """Floats with these numbers of significant bits, whose sum is `number`."""
    found = []
    for bits in widths:
        found.append(rounded(number - mp.fsum(found), bits))
    return tuple(found)


def compiler_constants():
    yield from tables(COMPILER_FITS)
    yield "#: ln(2) as a sum. The first part times any exponent is exact."
    yield f"LN2 = { {32: pieces(mp.ln2, 15, 24), 64: pieces(mp.ln2, 41, 53)} }"
    yield "#: 1 / ln(2) as a sum."
    yield f"LOG2_E = { {w: pieces(1 / mp.ln2, bits, bits) for w, bits in PRECISION.items()} }"
    yield "#: pi / 2 as a sum."
    yield f"HALF_PI = { {w: pieces(mp.pi / 2, *[bits] * 3) for w, bits in PRECISION.items()} }"
    yield "#: The same in f64. All but the last part are exact when multiplied by 20 bits."
    yield f"HALF_PI_SHORT = {pieces(mp.pi / 2, 33, 33, 33, 53)}"
    yield "#: pi / 4 in fixed point, with 64 bits after the point."
    yield f"QUARTER_PI_FIXED = {int(mp.nint(mp.pi * 2**62)):#x}"
    with mp.workprec(1300):
        digits = f"{int(2**1217 / mp.pi):x}"
    yield "#: 2 / pi in fixed point, with 1216 bits after the point."
    lines = "\n".join(repr(digits[start : start + 76]) for start in range(0, len(digits), 76))
    yield f"TWO_OVER_PI_FIXED = int({lines}, 16)"


def libdevice_constants():
    yield from tables(LIBDEVICE_FITS)
    yield "#: These are sums of two floats."
    yield f"HALF_PI = { {w: pieces(mp.pi / 2, bits, bits) for w, bits in PRECISION.items()} }"
    numbers = {
        "LN2": mp.ln2,
        "LN10": mp.ln10,
        "LOG10_E": 1 / mp.ln10,
        "LOG_PI": mp.log(mp.pi),
        "STIRLING_CONSTANT": (mp.log(2 * mp.pi) - 1) / 2,
        "TWO_THIRDS": mp.mpf(2) / 3,
    }
    for name, number in numbers.items():
        yield f"{name} = {pieces(number, 53, 53)}"


def write(path, lines):
    header = (
        '"""Written by tools/fit_polynomials.py.\n\n'
        "Tables are keyed by the float's width in bits. "
        'Polynomials start at their constant term.\n"""\n'
    )
    (ROOT / path).write_text("\n".join([header, *lines]))
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", ROOT / path], check=True)


if __name__ == "__main__":
    write("compiler/tilery_compiler/llvm/math/constants.py", compiler_constants())
    write("dsl/tilery/language/extra/libdevice/constants.py", libdevice_constants())
