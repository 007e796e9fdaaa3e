"""A normal form for whole-number formulas, so that equal ones are known to be equal.

A polynomial maps each product of atoms to its coefficient. An atom is the number of a formula that
is not taken apart, such as a free length or a quotient.
"""

from collections.abc import Container

Monomial = tuple[int, ...]
Polynomial = dict[Monomial, int]


def constant(value: int) -> Polynomial:
    """Return a number as a polynomial."""
    return {(): value} if value else {}


def add(a: Polynomial, b: Polynomial, sign: int = 1) -> Polynomial:
    """Return ``a + sign * b``."""
    total = dict(a)
    for atoms, coefficient in b.items():
        total[atoms] = total.get(atoms, 0) + sign * coefficient
    return {atoms: coefficient for atoms, coefficient in total.items() if coefficient}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    """Return ``a * b``."""
    product: Polynomial = {}
    for atoms, coefficient in a.items():
        terms = {tuple(sorted(atoms + others)): coefficient * c for others, c in b.items()}
        product = add(product, terms)
    return product


def exact_quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """Return ``a / b``, if the division is seen to leave nothing over."""
    quotient: Polynomial = {}
    lead = max(b, key=_degree_first)
    while a:
        atoms = max(a, key=_degree_first)
        rest = _without(atoms, lead)
        if rest is None or a[atoms] % b[lead]:
            return None
        term = {rest: a[atoms] // b[lead]}
        quotient = add(quotient, term)
        a = add(a, multiply(term, b), -1)
    return quotient


def is_at_least(a: Polynomial, least: int, non_negative: Container[int]) -> bool:
    """Say whether ``a >= least`` is seen to hold, given the atoms that are never negative."""
    return a.get((), 0) >= least and all(
        coefficient > 0 and all(atom in non_negative for atom in atoms)
        for atoms, coefficient in a.items()
        if atoms
    )


def _degree_first(atoms: Monomial) -> tuple[int, Monomial]:
    return len(atoms), atoms


def _without(atoms: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(atoms)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)
