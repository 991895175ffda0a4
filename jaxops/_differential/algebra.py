"""Which derivatives a pass has to carry, and Leibniz's rule among them.

An operator is a polynomial p(∂). The homogeneous parts of the wanted polynomials and all their
derivatives span a space on which Leibniz's rule closes. Each basis polynomial q of that space is a
channel, in which an array u is carried as q(∂)u. The Laplacian in d dimensions has d + 1 channels
beside the value, where a full expansion has d(d + 3)/2.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

# The variables of a monomial, sorted and repeated: ∂₀∂₂² is (0, 2, 2).
Monomial = tuple[int, ...]
FrozenPolynomial = tuple[tuple[Monomial, Fraction], ...]

# Up to so many channels of one degree are arrays of their own, which XLA fuses best. More are
# stacked, which keeps the program small.
MOST_SEPARATE = 6


class Polynomial(dict[Monomial, Fraction]):
    """The coefficients that are not zero. NumPy can form sums and products of arrays of these."""

    @classmethod
    def sum_of(cls, terms: Iterable[tuple[Monomial, Fraction]]) -> "Polynomial":
        result = cls()
        for monomial, coefficient in terms:
            result.add(monomial, coefficient)
        return result

    def add(self, monomial: Monomial, coefficient: Fraction) -> None:
        self[monomial] = self[monomial] + coefficient if monomial in self else coefficient
        if not self[monomial]:
            del self[monomial]

    def __add__(self, other: "Polynomial") -> "Polynomial":
        result = Polynomial(self)
        for term in other.items():
            result.add(*term)
        return result

    def __mul__(self, other: "Polynomial | Fraction") -> "Polynomial":
        factor = other if isinstance(other, Polynomial) else {(): other}
        pairs = itertools.product(self.items(), factor.items())
        return Polynomial.sum_of((tuple(sorted(m + n)), a * b) for (m, a), (n, b) in pairs)

    @property
    def degree(self) -> int:
        return max(map(len, self), default=0)


class Block(NamedTuple):
    """Channels of one degree that share an array: one alone, or several along a leading axis."""

    degree: int
    first: int
    size: int

    @property
    def stacked(self) -> bool:
        return self.size > 1


VALUE = Block(0, 0, 1)


class Term(NamedTuple):
    """Row k of a block of u·v has Σᵣ weights[k, r]·u[left][left_rows[k, r]]·v[right][…]."""

    left: Block
    right: Block
    left_rows: np.ndarray
    right_rows: np.ndarray
    weights: np.ndarray


class Algebra:
    """The channels for some operators.

    The basis is in reduced echelon form: each polynomial has a pivot, a monomial with the
    coefficient 1 that no other has.
    """

    def __init__(self, operators: Iterable[FrozenPolynomial]) -> None:
        parts: dict[int, list[Polynomial]] = defaultdict(list)
        for operator in operators:
            for degree, terms in itertools.groupby(sorted(operator, key=_degree), _degree):
                parts[degree].append(Polynomial(terms))
        self.order = max(parts, default=0)
        self.polynomials: dict[Block, list[Polynomial]] = {VALUE: [Polynomial({(): Fraction(1)})]}
        self.pivots: dict[Monomial, tuple[Block, int]] = {(): (VALUE, 0)}
        for degree in range(self.order, 0, -1):
            basis = _echelon_form(parts[degree])
            size = len(basis) if len(basis) > MOST_SEPARATE else 1
            for number, pivot in enumerate(sorted(basis)):
                block = Block(degree, number - number % size, size)
                self.polynomials.setdefault(block, []).append(basis[pivot])
                self.pivots[pivot] = block, number % size
                parts[degree - 1] += _derivatives(basis[pivot])

    @functools.cached_property
    def terms(self) -> dict[Block, list[Term]]:
        return {block: self._leibniz(block) for block in self.polynomials}

    def blocks(self, order: int) -> list[Block]:
        """Those of derivatives up to an order, by rising degree."""
        return sorted(block for block in self.polynomials if 0 < block.degree <= order)

    def _leibniz(self, block: Block) -> list[Term]:
        found: dict[tuple[Block, Block], list[list[tuple[int, int, float]]]] = {}
        for row, polynomial in enumerate(self.polynomials[block]):
            for monomial, coefficient in polynomial.items():
                for first, second, count in _splits(monomial):
                    if first in self.pivots and second in self.pivots:
                        (left, i), (right, j) = self.pivots[first], self.pivots[second]
                        if (left, right) not in found:
                            found[left, right] = [[] for _ in range(block.size)]
                        found[left, right][row].append((i, j, float(count * coefficient)))
        terms = []
        for (left, right), rows in sorted(found.items()):
            width = max(map(len, rows))
            padded = np.array([row + [(0, 0, 0.0)] * (width - len(row)) for row in rows])
            i, j, weights = np.moveaxis(padded, -1, 0)
            terms.append(Term(left, right, i.astype(np.int32), j.astype(np.int32), weights))
        return terms


def algebra_for(operators: Iterable[Polynomial]) -> Algebra:
    return _cached_algebra(tuple(dict.fromkeys(tuple(p.items()) for p in operators)))


_cached_algebra = functools.lru_cache(maxsize=256)(Algebra)


def laplacian_in(variables: Iterable[int]) -> Polynomial:
    return Polynomial.sum_of(((v, v), Fraction(1)) for v in variables)


def passengers(operators: list[Polynomial]) -> dict[Monomial, Polynomial]:
    """First derivatives that can ride in a higher channel, by that channel's pivot.

    Moving x along a curve in place of a line adds any first derivative to a channel, which must
    be no factor in Leibniz's rule. So ∂t - ∂x² needs no channel for ∂t.
    """
    if not any(p.degree > 1 and 1 in map(len, p) for p in operators):
        return {}
    algebra = algebra_for(Polynomial(t for t in p.items() if _degree(t) > 1) for p in operators)
    channels = itertools.chain(*algebra.polynomials.values())
    factors = [factor for channel in channels for factor in _derivatives(channel)]
    rows = _echelon_form(
        Polynomial((m, c) for m, c in p.items() if len(m) == 1 or (m and m in algebra.pivots))
        for p in factors + operators
    )
    tails = {pivot: Polynomial(t for t in rows[pivot].items() if _degree(t) == 1) for pivot in rows}
    return {pivot: tail for pivot, tail in tails.items() if len(pivot) > 1 and tail}


def _degree(term: tuple[Monomial, Fraction]) -> int:
    return len(term[0])


def _echelon_form(polynomials: Iterable[Polynomial]) -> dict[Monomial, Polynomial]:
    """A basis of their span, by pivot. Exact fractions leave no doubt about the rank."""
    basis: dict[Monomial, Polynomial] = {}
    # The pivots of the basis polynomials that have had each other monomial.
    holders: dict[Monomial, set[Monomial]] = defaultdict(set)
    for given in polynomials:
        rest = Polynomial(given)
        for pivot in given.keys() & basis.keys():
            _subtract(rest, rest[pivot], basis[pivot])
        if not rest:
            continue
        # The largest coefficient of the highest degree keeps the others, and so rounding, small.
        pivot = min(rest, key=lambda monomial: (-len(monomial), -abs(rest[monomial]), monomial))
        rest *= 1 / rest[pivot]
        changed = [other for other in holders.pop(pivot, ()) if pivot in basis[other]]
        for other in changed:
            _subtract(basis[other], basis[other][pivot], rest)
        for monomial in rest.keys() - {pivot}:
            holders[monomial].update([pivot, *changed])
        basis[pivot] = rest
    return basis


def _subtract(target: Polynomial, factor: Fraction, polynomial: Polynomial) -> None:
    for monomial, coefficient in polynomial.items():
        target.add(monomial, -factor * coefficient)


def _derivatives(polynomial: Polynomial) -> list[Polynomial]:
    by_variable: dict[int, Polynomial] = defaultdict(Polynomial)
    for monomial, coefficient in polynomial.items():
        for variable, power in Counter(monomial).items():
            place = monomial.index(variable)
            by_variable[variable][monomial[:place] + monomial[place + 1 :]] = power * coefficient
    return list(by_variable.values())


def _splits(monomial: Monomial) -> Iterator[tuple[Monomial, Monomial, int]]:
    """Each way to share the derivatives between two factors, and how often it occurs."""
    powers = Counter(monomial)
    for taken in itertools.product(*(range(power + 1) for power in powers.values())):
        first = Counter(dict(zip(powers, taken, strict=True)))
        count = math.prod(map(math.comb, powers.values(), taken))
        yield tuple(first.elements()), tuple((powers - first).elements()), count
