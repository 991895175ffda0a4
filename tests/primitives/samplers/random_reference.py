"""The samplers' uniform stream in NumPy integers and mpmath, to pin it."""

import mpmath

from tests.primitives.samplers.stream import words


def uniforms(key, count):
    """Exact uniforms for the first elements, by way of JAX's own Threefry."""
    result = []
    for high, low in words(key, count).T.tolist():
        tail = mpmath.mpf((high % 2**31) * 2**31 + (low >> 1 | 1)) / 2**63
        result.append(1 - tail if high >> 31 else tail)
    return result


def truncated_quantile(u, mean, std, a, b):
    """Newton's method on the CDF, mirrored so that no tail rounds to 1."""
    low, high = (mpmath.mpf(a) - mean) / std, (mpmath.mpf(b) - mean) / std
    if low > 0:
        return -truncated_quantile(1 - u, -mean, std, -b, -a)
    target = mpmath.log((1 - u) * mpmath.ncdf(low) + u * mpmath.ncdf(high))
    # log Φ is concave, so Newton's method converges from the upper bound.
    z = min(high, mpmath.mpf(0))
    for _ in range(200):
        step = (mpmath.log(mpmath.ncdf(z)) - target) * mpmath.ncdf(z) / mpmath.npdf(z)
        z -= step
        if abs(step) < mpmath.mp.eps * 1000 * (1 + abs(z)):
            return mean + std * z
    raise ArithmeticError("the reference did not converge")
