"""Print the coefficient tables of the samplers' normal_tables.py, fitted with mpmath.

The tables define the Gaussian streams, which must not change; this records where they come from.
"""

import mpmath as mp

mp.mp.dps = 60


def quantile_ratio(t):
    w = 40 / (mp.mpf(5) / 3 - t) - 15
    x = mp.sqrt(-mp.expm1(-w))
    return mp.sqrt(2) * mp.erfinv(x) / x


def scaled_mills_ratio(y):
    if y == 1:
        return mp.mpf(1)
    z = 4 * (1 + y) / (1 - y)
    return (z + 4) * mp.ncdf(-z) / mp.npdf(z)


def table(function, terms):
    coefficients = mp.chebyfit(function, [-1, 1], terms)
    grid = mp.linspace(-0.9999, 0.9999, 200)
    error = max(abs(mp.polyval(coefficients, t) / function(t) - 1) for t in grid)
    return tuple(float(c) for c in reversed(coefficients)), float(error)


if __name__ == "__main__":
    for function, sizes in ((quantile_ratio, (17, 38)), (scaled_mills_ratio, (12, 25))):
        print(f"{function.__name__.upper()} = {{")
        for bits, terms in zip((32, 64), sizes, strict=True):
            coefficients, error = table(function, terms)
            print(f"    # Relative error {error:.0e}.\n    {bits}: {coefficients},")
        print("}")
