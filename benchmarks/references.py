"""True values and derivatives of tanh and the activations, from their definitions in mpmath.

Each definition is evaluated on a truncated power series, with so many bits that whatever cancels
leaves every normal float64 intact. None of the library's rearranged formulas is used.
"""

import functools
import math

import mpmath
import numpy as np

# Rounding errors then lie some 250 bits below the smallest normal float64.
_BITS = 1300


class Series:
    """The first Taylor coefficients of a function, with the arithmetic that definitions need."""

    def __init__(self, terms):
        self.terms = list(terms)
        self.value = self.terms[0]

    def constant(self, value):
        return Series([mpmath.mpf(value)] + [mpmath.mpf(0)] * (len(self.terms) - 1))

    def __add__(self, other):
        other = other if isinstance(other, Series) else self.constant(other)
        return Series(a + b for a, b in zip(self.terms, other.terms, strict=True))

    def __mul__(self, other):
        if not isinstance(other, Series):
            return Series(a * other for a in self.terms)
        return Series(
            mpmath.fdot(self.terms[: n + 1], other.terms[n::-1]) for n in range(len(self.terms))
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self):
        return self * -1

    def __sub__(self, other):
        return self + -other

    def reciprocal(self):
        result = [1 / self.value]
        for n in range(1, len(self.terms)):
            result.append(-mpmath.fdot(self.terms[n:0:-1], result) * result[0])
        return Series(result)

    def _rates(self):
        return [n * term for n, term in enumerate(self.terms)]

    def exp(self):
        rates, result = self._rates(), [mpmath.exp(self.value)]
        for n in range(1, len(rates)):
            result.append(mpmath.fdot(rates[n:0:-1], result) / n)
        return Series(result)

    def composed(self, value, slope):
        """f of this series, from f's value and the series of f′."""
        product = (Series(self._rates()) * slope).terms
        return Series([value] + [product[n] / n for n in range(1, len(product))])


def _sigmoid(x):
    return (1 + (-x).exp()).reciprocal()


def _tanh(x):
    return 2 * _sigmoid(2 * x) - 1


def _softplus(x, beta=1, threshold=20):
    if beta * x.value > threshold:
        return x
    e = (beta * x).exp()
    return e.composed(mpmath.log1p(e.value), (1 + e).reciprocal()) * (1 / mpmath.mpf(beta))


def _gelu(x, approximate=False):
    if approximate in (True, "tanh"):
        inner = (x + x * x * x * mpmath.mpf("0.044715")) * mpmath.sqrt(2 / mpmath.pi)
        return x * (1 + _tanh(inner)) * 0.5
    density = (x * x * -0.5).exp() * (1 / mpmath.sqrt(2 * mpmath.pi))
    with mpmath.workprec(200):  # Slow at full precision, and it never cancels deeply.
        probability = mpmath.ncdf(x.value) if abs(x.value) < 100 else int(x.value > 0)
    return x * x.composed(probability, density)


def _elu(x, alpha=1):
    return x if x.value > 0 else (x.exp() - 1) * alpha


def _celu(x, alpha=1):
    return x if x.value > 0 else ((x * (1 / mpmath.mpf(alpha))).exp() - 1) * alpha


def _clip(x, low, high):
    return x if low < x.value < high else x.constant(low if x.value <= low else high)


def _softsign(x):
    value = x * (1 + (x if x.value > 0 else -x)).reciprocal()
    # At 0 the even derivatives jump, and count as the mean of their two sides.
    return value if x.value else (value + x * (1 + x).reciprocal()) * 0.5


SMOOTH = {
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "log_sigmoid": lambda x: -_softplus(-x, threshold=math.inf),
    "softplus": _softplus,
    "silu": lambda x: x * _sigmoid(x),
    "swish": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "mish": lambda x: x * _tanh(_softplus(x, threshold=math.inf)),
    "elu": _elu,
    "celu": _celu,
    "selu": lambda x, scale=1.0507009873554805, alpha=1.6732632423543772: _elu(x, alpha) * scale,
    "softsign": _softsign,
    "tanhshrink": lambda x: x - _tanh(x),
    "stanh": lambda x, scale_a=0.67, scale_b=1.7159: _tanh(x * scale_a) * scale_b,
}
PIECEWISE = {
    "relu": lambda x: _clip(x, 0, math.inf),
    "relu6": lambda x: _clip(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01: x if x.value >= 0 else x * negative_slope,
    "hardswish": lambda x: x * _clip(x + 3, 0, 6) * (1 / mpmath.mpf(6)),
    "hardsigmoid": lambda x, slope=0.1666667, offset=0.5: _clip(x * slope + offset, 0, 1),
    "hardtanh": lambda x, min=-1, max=1: _clip(x, min, max),
    "softshrink": lambda x, threshold=0.5: (
        x - _clip(x, -threshold, threshold) if abs(x.value) > threshold else x * 0
    ),
    "hardshrink": lambda x, threshold=0.5: x if abs(x.value) >= threshold else x * 0,
    "thresholded_relu": lambda x, threshold=1, value=0: (
        x if x.value > threshold else x.constant(value)
    ),
}


@functools.cache
def derivatives(name, x, highest, **params):
    """The named function and its derivatives up to ``highest`` at a finite x, as mpmath numbers."""
    with mpmath.workprec(_BITS):
        variable = Series(map(mpmath.mpf, [float(x), 1, *[0] * highest][: highest + 1]))
        series = (SMOOTH | PIECEWISE)[name](variable, **params)
        return tuple(term * math.factorial(n) for n, term in enumerate(series.terms))


def reference(name, order, x, **params):
    """One derivative of the named function at a finite x, as an mpmath number."""
    return derivatives(name, x, order, **params)[order]


def scaled_errors(name, points, computed, **params):
    """Errors in units of eps·(|f⁽ⁿ⁾| + |x·f⁽ⁿ⁺¹⁾|), where ``computed[n]`` holds order n.

    ``points`` is a NumPy array, whose dtype gives eps. Where the true value is too small to be a
    normal number, any result that small has error 0; where it overflows, so has the right infinity.
    A NaN has an infinite error.
    """
    info = np.finfo(points.dtype)
    eps, tiny, largest = float(info.eps), float(info.tiny), float(info.max)
    errors = np.zeros((len(computed), len(points)))
    for i, x in enumerate(points.tolist()):
        true = derivatives(name, x, len(computed), **params)
        for n, row in enumerate(computed):
            got, unit = float(row[i]), eps * (abs(true[n]) + abs(x * true[n + 1]))
            underflows = abs(true[n]) < tiny and abs(got) <= tiny
            overflows = abs(true[n]) > largest and got == math.copysign(math.inf, true[n])
            if not (underflows or overflows):
                measurable = unit and math.isfinite(got)
                errors[n, i] = abs(got - true[n]) / unit if measurable else math.inf
    return errors
