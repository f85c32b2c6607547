"""Arithmetic in a normal form, in which spellings of one formula are equal.

A formula is a polynomial. Its atoms are arrays, and other functions applied to formulas.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, Self

from jaxcnn.compiler.constants import number
from jaxcnn.compiler.graph import Value

Monomial = frozenset[tuple[Hashable, int]]  # atoms and their powers
DIGITS = 6  # to which constants are compared
MOST_TERMS = MOST_STEPS = 64


class Unknown(Exception):
    """A value is no formula of the arrays in question."""


class Formula(dict[Monomial, float]):
    """The coefficient of each monomial."""

    @classmethod
    def atom(cls, *parts: Any) -> Self:
        return cls({frozenset({(tuple(p.key if isinstance(p, Formula) else p for p in parts), 1)}): 1.0})

    @classmethod
    def of(cls, constant: float) -> Self:
        return cls({frozenset(): constant} if constant else {})

    @property
    def key(self) -> frozenset[tuple[Monomial, float]]:
        return frozenset((monomial, float(f"{c:.{DIGITS}g}")) for monomial, c in self.items())

    @property
    def constant(self) -> float | None:
        return self.get(frozenset(), 0.0) if self.keys() <= {frozenset()} else None

    def __add__(self, other: Formula) -> Formula:
        total = Formula(self)
        for monomial, c in other.items():
            total[monomial] = total.get(monomial, 0) + c
            if abs(total[monomial]) < abs(c) * 10**-DIGITS:
                del total[monomial]
        return total

    def __neg__(self) -> Formula:
        return Formula({monomial: -c for monomial, c in self.items()})

    def __sub__(self, other: Formula) -> Formula:
        return self + -other

    def __mul__(self, other: Formula) -> Formula:
        if len(self) * len(other) > MOST_TERMS:
            raise Unknown
        terms = (Formula({_times(a, b): c * d}) for a, c in self.items() for b, d in other.items())
        return sum(terms, Formula())

    def __pow__(self, exponent: float) -> Formula:
        if exponent in (1, 2, 3, 4):
            return functools.reduce(Formula.__mul__, [self] * int(exponent))
        if self.constant is not None and (self.constant > 0 or (self.constant and exponent == -1)):
            return Formula.of(self.constant**exponent)
        match [(*monomial, c) for monomial, c in self.items()]:
            case [((("pow", base, 0.5), 1), 1)] if exponent == -1:
                return Formula.atom("pow", base, -0.5)
        return Formula.atom("pow", self, exponent)


def _times(a: Monomial, b: Monomial) -> Monomial:
    powers = dict(a)
    return frozenset((powers | {atom: powers.get(atom, 0) + n for atom, n in b}).items())


def _unordered(name: str) -> Callable[..., Formula]:
    return lambda *operands: Formula.atom(name, frozenset(operand.key for operand in operands))


def _select(which: Formula, *cases: Formula) -> Formula:
    return Formula.atom("select", which, *cases) if which.constant is None else cases[int(which.constant)]


def _power(base: Formula, exponent: Formula) -> Formula:
    if exponent.constant is None:
        raise Unknown
    return base**exponent.constant


_OPAQUE = "erf", "exp", "ge", "gt", "logistic", "relu", "relu6", "tanh"
RULES: dict[str, Callable[..., Formula]] = {
    "add": Formula.__add__,
    "sub": Formula.__sub__,
    "mul": Formula.__mul__,
    "neg": Formula.__neg__,
    "div": lambda a, b: a * b**-1,
    "pow": _power,
    "square": lambda a: a**2,
    "sqrt": lambda a: a**0.5,
    "rsqrt": lambda a: a**-0.5,
    "erfc": lambda a: Formula.of(1) + Formula.atom("erf", -a),
    "select_n": _select,
    "lt": lambda a, b: Formula.atom("gt", b, a),
    "le": lambda a, b: Formula.atom("ge", b, a),
    "copy": lambda a: a,
    **{name: _unordered(name) for name in ("and", "max", "min")},
    **{name: functools.partial(Formula.atom, name) for name in _OPAQUE},
}


def is_arithmetic(value: Value) -> bool:
    """Whether `formula_of` can see through it."""
    is_same = value.name == "convert_element_type" and value.dtype == value.inputs[0].dtype
    return value.name in RULES or value.name == "integer_pow" or is_same


def formula_of(root: Value, leaf: Callable[[Value], Formula | None]) -> Formula:
    """A value as a formula. `leaf` gives that of each value that is not to be expanded."""

    @functools.cache
    def expand(value: Value) -> Formula:
        if (constant := number(value)) is not None:
            return Formula.of(constant) if math.isfinite(constant) else Formula.atom("number", str(constant))
        if (found := leaf(value)) is not None:
            return found
        if not is_arithmetic(value) or expand.cache_info().misses > MOST_STEPS:
            raise Unknown
        operands = [expand(operand) for operand in value.inputs]
        if value.name == "integer_pow":
            return operands[0] ** value.params["y"]
        return RULES[value.name](*operands) if value.name in RULES else operands[0]

    return expand(root)
