"""The search: from the best candidate so far, to the untried one that is most like it."""

import itertools
import json
import math
import numbers
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from tqdm import tqdm

from sparsetir.backend import target_name
from sparsetir.errors import InputError, SparseTIRError
from sparsetir.tune import _measure, _records
from sparsetir.tune._measure import Call
from sparsetir.tune._records import Record

Config = dict[str, Any]
Space = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]]

BUDGET = 30.0
_MOST_CANDIDATES = 100_000
_ROUNDS, _FINAL_ROUNDS = 7, 21
# A smaller gain may be noise.
_LEAST_GAIN = 1.03


def search(
    prepare: Callable[[Config], Call],
    space: Space,
    program: Any,
    matrices: Sequence[Any] = (),
    target: str = "cpu",
    budget: float = BUDGET,
    expected: Any = None,
    progress: bool = True,
) -> Record:
    """The fastest config of ``space`` whose results are right.

    ``space`` lists the configs, or each key's values. The first config is the default.
    ``prepare(config)`` builds a function of no arguments, which does the job and returns its
    arrays. They must equal ``expected``, or else the default's. No candidate is begun after
    ``budget`` seconds. The outcome is stored under the ``program`` (a function, or any text), the
    space, the statistics of the ``matrices`` and the device, and is then returned at once.
    """
    configs, target = _configs_of(space), target_name(target)
    if target == "cuda-sim":
        raise InputError("the simulator gives no times, so it cannot tune")
    if not isinstance(budget, numbers.Real) or not budget > 0:
        raise InputError(f"the budget must be a positive number of seconds, not {budget!r}")
    if not isinstance(program, str) and not hasattr(program, "script"):
        raise InputError(f"program must be a T.prim_func or a text, not {type(program).__name__}")
    key = {
        "program": _records.digest(program if isinstance(program, str) else program.script()),
        "space": _records.digest(configs),
        "matrices": [_records.statistics_of(matrix) for matrix in matrices],
        "device": _records.device_of(target),
    }
    known = _records.find(key)
    if known is not None and known.config in configs:
        return known
    shown = tqdm(total=len(configs), desc="tuning", leave=False, disable=None if progress else True)
    with shown:
        record = _Search(prepare, configs, target, expected).run(budget, shown)
    _records.store(key, record)
    return record


def _configs_of(space: Space) -> list[Config]:
    if isinstance(space, Mapping):
        for name, values in space.items():
            if isinstance(values, str) or not isinstance(values, Sized):
                raise InputError(f"space[{name!r}] must list the values to try, but is {values!r}")
        if (count := math.prod(map(len, space.values()))) > _MOST_CANDIDATES:
            raise InputError(f"the space has {count:,} configs; the most is {_MOST_CANDIDATES:,}")
        space = [dict(zip(space, each, strict=True)) for each in itertools.product(*space.values())]
    try:
        configs: list[Config] = json.loads(json.dumps([dict(config) for config in space]))
    except (TypeError, ValueError) as error:
        raise InputError(f"a config must be a dict that JSON can hold: {error}") from error
    if not configs:
        raise InputError("the space has no configs")
    return configs


def _distance(a: Config, b: Config) -> int:
    return sum(a.get(key) != b.get(key) for key in a.keys() | b.keys())


class _Search:
    def __init__(
        self, prepare: Callable[[Config], Call], configs: list[Config], target: str, expected: Any
    ) -> None:
        self.started, self.prepare, self.target = time.monotonic(), prepare, target
        self.default, *self.untried = configs
        self.default_call = prepare(dict(self.default))
        results = _measure.taken(self.default_call())
        self.expected = results if expected is None else _measure.taken(expected, spoil=False)
        if fault := _measure.mismatch(results, self.expected):
            raise InputError(f"the default config {self.default} fails the check: {fault}")
        self.best, self.best_call, self.gain = self.default, self.default_call, 1.0

    def run(self, budget: float, shown: Any) -> Record:
        trials = [{"config": self.default, "speedup": 1.0}]
        while self.untried and time.monotonic() - self.started < budget:
            shown.set_postfix_str(f"best {self.gain:.2f}x", refresh=False)
            shown.update()
            config = min(self.untried, key=lambda other: _distance(other, self.best))
            self.untried.remove(config)
            trials.append({"config": config, **self._try(config)})
        if self.best is not self.default:
            # The best of many noisy times flatters, so the winner must win once more.
            gain = _measure.speedup(self.best_call, self.default_call, _FINAL_ROUNDS, self.target)
            if gain >= _LEAST_GAIN:
                return Record(self.best, round(gain, 3), trials)
        return Record(self.default, 1.0, trials)

    def _try(self, config: Config) -> dict[str, Any]:
        # Timing has left right values in memory that this candidate may be given.
        _measure.taken(self.best_call())
        try:
            call = self.prepare(dict(config))
            fault = _measure.mismatch(_measure.taken(call()), self.expected)
        except (SparseTIRError, MemoryError) as error:
            return {"refused": str(error).partition("\n")[0]}
        if fault:
            return {"wrong": fault}
        gain = _measure.speedup(call, self.best_call, _ROUNDS, self.target)
        total = self.gain * gain
        if gain >= _LEAST_GAIN:
            self.best, self.best_call, self.gain = config, call, total
        return {"speedup": round(total, 3)}
