from collections import Counter
from itertools import pairwise

import pytest

from sparsetir.bench._timing import median_seconds


def test_medians_ignore_cold_starts_and_stalls():
    costs = {(lambda: None): cost for cost in (2e-6, 1e-3, 3.0)}
    samples = Counter()

    def stopwatch(call, repeats):
        samples[call] += 1
        stall = 50.0 if samples[call] % 5 == 1 else 0.0
        return costs[call] * repeats + stall

    assert median_seconds(list(costs), stopwatch) == pytest.approx(list(costs.values()))


def test_rounds_are_interleaved_in_varying_order():
    calls = [lambda: None for _ in range(3)]
    order = []

    def stopwatch(call, repeats):
        if repeats > 1:
            order.append(calls.index(call))
        return 1e-4 * repeats

    median_seconds(calls, stopwatch)
    assert all(sorted(order[at : at + 3]) == [0, 1, 2] for at in range(0, len(order), 3))
    assert {pair for pair in pairwise(order) if pair[1] == 0} >= {(1, 0), (2, 0)}


def test_only_slow_peers_get_three_rounds():
    costs = {(lambda: None): cost for cost in (0.5, 0.1, 0.29, 0.31)}
    samples = Counter()

    def stopwatch(call, repeats):
        samples[call] += 1
        return costs[call] * repeats

    median_seconds(list(costs), stopwatch)
    warm_up = 3
    assert [samples[call] - warm_up for call in costs] == [9, 9, 9, 3]
