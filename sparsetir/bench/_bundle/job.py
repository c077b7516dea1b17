"""A case's random operands, its right results, and torch's ways of getting them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparsetir.bench._bundle import cusparse, structures
from sparsetir.bench._bundle.cases import Case
from sparsetir.bench._bundle.formulas import formula_of, with_gradients
from sparsetir.errors import SparseTIRError

Call = Callable[[], list[Any]]
# An error may be this share of the element's size plus the usual size of those around it.
_TOLERANCES = {"float32": 1e-4, "float16": 4 * 2.0**-10, "bfloat16": 4 * 2.0**-7}


class Job:
    def __init__(self, case: Case, checksum: int, slots: Sequence[Any], device: str) -> None:
        self._case, self._given = case, structures.generate(case.structure, case.is_large)
        if structures.checksum(self._given) != checksum:
            raise SparseTIRError("this NumPy generates another structure than the exported one")
        # GAT's score gradients are differences, of which one side comes from the rounded result.
        cancels = case.operator == "gat" and case.backward and case.dtype != "float32"
        self._tolerance = _TOLERANCES[case.dtype] * (4 if cancels else 1)
        generator = torch.Generator(device).manual_seed(0)
        self.operands = [
            (2 * torch.rand(shape, generator=generator, device=device) - 1).to(getattr(torch, kind))
            for _, shape, kind, _ in slots
        ]
        self._count = sum(not name.startswith("grad") for name, *_ in slots)
        self._formula = formula_of(case.operator, self._given, case.settings, device)
        self._expected = self._by_formula([x.double() for x in self.operands])

    def peers(self) -> dict[str, Callable[[], Call]]:
        """What prepares each, the best first."""
        name, inputs, grads = self._case.operator, *self._parted(self.operands)
        found: dict[str, Callable[[], Call]] = {}
        if name in ("spmm", "sddmm"):
            found["cuSPARSE"] = lambda: cusparse.job_of(name, self._given, inputs, grads)
        label = "dense SDPA" if name == "attention" else "eager torch"
        return found | {label: lambda: lambda: self._by_formula(self.operands)}

    def compared(self, results: list[Any]) -> dict[str, Any]:
        """The largest error as a share of the tolerance, and where any result is beyond it."""
        worst, faults = 0.0, []
        # GAT's dropout mask has no gradient, and its results have spare rows.
        for number, (result, right) in enumerate(zip(results, self._expected, strict=False)):
            result = result[: len(right)] if self._case.operator == "gat" else result
            if result.shape != right.shape:
                raise SparseTIRError(f"result {number} is {result.shape}; expected {right.shape}")
            tolerance = self._tolerance * (right.abs() + _usual_size(right))
            shares = ((result.double() - right).abs() / tolerance).nan_to_num(1e30, 1e30).flatten()
            worst, at = max(worst, float(shares.max())), int(shares.argmax())
            if count := int((shares > 1).sum()):
                faults.append(
                    f"{count:,} of {len(shares):,} values of result {number} are wrong; element "
                    f"{at} is {float(result.flatten()[at]):.7g}, "
                    f"expected {float(right.flatten()[at]):.7g}"
                )
        outcome = {"status": "wrong", "error": ". ".join(faults)} if faults else {"status": "ok"}
        return {**outcome, "share_of_tolerance": worst}

    def _by_formula(self, operands: list[Any]) -> list[Any]:
        return with_gradients(self._formula, *self._parted(operands))

    def _parted(self, operands: list[Any]) -> tuple[list[Any], list[Any]]:
        return operands[: self._count], operands[self._count :]


def _usual_size(values: Any) -> Any:
    """The root mean square of all values, or of the row's where that is more, as in a hub."""
    squares = values.square()
    by_row = squares.mean(list(range(1, values.ndim)), True) if values.ndim > 1 else squares.mean()
    return by_row.maximum(squares.mean()).sqrt().clamp(min=1e-30)
