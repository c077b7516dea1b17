"""Times rival calls in interleaved rounds, so that a busy machine slows them all alike."""

import math
import random
import statistics
from collections.abc import Callable, Sequence

from sparsetir.bench._case import Call

Stopwatch = Callable[[Call, int], float]

_WARM_UP_CALLS = 3
_SAMPLE_SECONDS = 0.004
_MOST_REPEATS = 1000
_BUDGET_SECONDS = 2.0
_FEWEST_ROUNDS = 9
_MOST_ROUNDS = 41
_SLOW_RATIO = 3
_SLOW_ROUNDS = 3


def median_seconds(
    calls: Sequence[Call], stopwatch: Stopwatch, most_repeats: int = _MOST_REPEATS
) -> list[float]:
    """Each call's median time. `stopwatch(call, n)` gives the seconds that n calls take.

    The first call is ours. Any other that is far behind the fastest runs in only a few rounds.
    """
    estimates = [min(stopwatch(call, 1) for _ in range(_WARM_UP_CALLS)) for call in calls]
    repeats = [min(math.ceil(_SAMPLE_SECONDS / max(x, 1e-9)), most_repeats) for x in estimates]
    everyone = list(range(len(calls)))
    close = [at for at in everyone if at == 0 or estimates[at] <= _SLOW_RATIO * min(estimates)]
    round_seconds = sum(estimates[at] + max(estimates[at], _SAMPLE_SECONDS) for at in close)
    rounds = min(max(int(_BUDGET_SECONDS / round_seconds), _FEWEST_ROUNDS), _MOST_ROUNDS)
    full_rounds = {step * rounds // _SLOW_ROUNDS for step in range(_SLOW_ROUNDS)}

    samples: list[list[float]] = [[] for _ in calls]
    shuffler = random.Random(0)
    for number in range(rounds):
        runners = everyone if number in full_rounds else close
        # In a fixed order, one call would always inherit the same rival's caches and heap.
        for index in shuffler.sample(runners, len(runners)):
            calls[index]()  # Wakes the threads, which fall asleep during a serial rival.
            samples[index].append(stopwatch(calls[index], repeats[index]) / repeats[index])
    return [statistics.median(times) for times in samples]
