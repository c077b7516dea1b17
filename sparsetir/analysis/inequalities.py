"""Proves that a polynomial is not negative, from others that are not."""

import math

from sparsetir.analysis.polynomial import Monomial, Poly, without

_DEPTH = 7
_STEPS = 400


class Inequalities:
    """Cancels the terms that may be negative one by one, later atoms first."""

    def __init__(self) -> None:
        self.facts: list[Poly] = []
        self.non_negative: set[int] = set()
        self._steps = 0
        self._tried: set[Poly] = set()

    def assume(self, fact: Poly) -> None:
        if fact.single_atom is not None:
            self.non_negative.add(fact.single_atom)
        elif fact.constant is None:
            self.facts.append(fact)

    def proves(self, claim: Poly) -> bool:
        self._steps, self._tried = _STEPS, set()
        return self._search(claim, _DEPTH)

    def proves_below(self, value: Poly, bound: Poly) -> bool:
        """Whether ``0 <= value < bound``."""
        return self.proves(value) and self.proves(bound - value - 1)

    def _is_non_negative(self, monomial: Monomial) -> bool:
        return self.non_negative.issuperset(monomial)

    def _search(self, claim: Poly, depth: int) -> bool:
        doubtful = [m for m, c in claim.terms.items() if c < 0 or not self._is_non_negative(m)]
        if not doubtful:
            return True
        if depth == 0 or self._steps <= 0 or claim in self._tried:
            return False
        self._steps -= 1
        self._tried.add(claim)
        target = max(doubtful, key=lambda monomial: monomial[::-1])
        attempts = [rest for fact in self.facts for rest in self._cancel(claim, target, fact)]
        attempts.sort(key=lambda rest: len(rest.terms))
        return any(self._search(rest, depth - 1) for rest in attempts)

    def _cancel(self, claim: Poly, target: Monomial, fact: Poly) -> list[Poly]:
        """Claims without ``target``, any of which gives ``claim`` together with ``fact``."""
        scale, results = claim.terms[target], []
        for monomial, other in fact.terms.items():
            factor = without(target, monomial) if monomial or not target else None
            if factor is None or scale * other < 0 or not self._is_non_negative(factor):
                continue
            common = math.gcd(scale, other)
            times = abs(other) // common
            # Among integers, x >= 0 follows from times * x > -times.
            results.append(
                claim * times + (times - 1) - fact * Poly([(factor, abs(scale) // common)])
            )
        return results
