"""The results of a run, as a table and as JSON."""

import collections
import json
import time
from pathlib import Path

from sparsetir import __version__
from sparsetir._toolchain.files import replacing
from sparsetir.errors import InputError
from sparsetir.runtime.archive import Json

_FORMAT, _VERSION = "sparsetir gpu bench", 1
_ROW = "{:<44} {:>7} {:>10} {:>8} {:>9} {:>6}  {}"


class Report:
    """Every variant is listed from the start, and is "skipped" until it has run."""

    def __init__(self, path: Path, entries: list[Json]) -> None:
        self._path, self._started, self._has_heading = path, time.monotonic(), False
        self.machine: Json = {}
        self.cases = [
            {
                "name": entry["name"],
                **{k: x for k, x in entry["case"].items() if k not in ("variants", "candidates")},
                "variants": [
                    {"label": each["label"], "format": each.get("format"), "status": "skipped"}
                    for each in entry["variants"]
                ],
                "peer": None,
            }
            for entry in entries
        ]

    @property
    def counts(self) -> collections.Counter[str]:
        return collections.Counter(x["status"] for case in self.cases for x in case["variants"])

    def save(self) -> None:
        content = {
            "format": _FORMAT,
            "version": _VERSION,
            "sparsetir": __version__,
            "machine": self.machine,
            "is_complete": not self.counts["skipped"],
            "seconds": time.monotonic() - self._started,
            "cases": self.cases,
        }
        try:
            with replacing(self._path) as partial:
                partial.write_text(json.dumps(content, indent=1), encoding="utf-8")
        except OSError as error:
            raise InputError(f"{self._path} cannot be written: {error.strerror}") from error

    def print_case(self, case: Json) -> None:
        """A row if it was timed, and a line for each fault."""
        variants, peer = case["variants"], case["peer"] or {}
        if timed := [each for each in variants if "seconds" in each]:
            if not self._has_heading:
                headings = ("right", "first, µs", "best, µs", "torch, µs", "ratio", "best; peer")
                print(_ROW.format("case", *headings))
                self._has_heading = True
            best = min(timed, key=lambda each: each["seconds"])
            times = (
                f"{x['seconds'] * 1e6:.1f}" if "seconds" in x else "-"
                for x in (variants[0], best, peer)
            )
            ratio = f"{peer['seconds'] / best['seconds']:.2f}" if "seconds" in peer else "-"
            name, right = case["name"].removesuffix("-large"), f"{len(timed)}/{len(variants)}"
            labels = f"{best['label']}; {peer.get('label', 'none')}"
            print(_ROW.format(name, right, *times, ratio, labels), flush=True)
        for each in (*variants, {"label": "torch", **peer}):
            if "error" in each:
                cause = " ".join(each["error"].split())[:300]
                print(f"{each['status']}: {case['name']}, {each['label']}: {cause}", flush=True)

    def print_summary(self) -> None:
        counts = ", ".join(f"{self.counts[x]} {x}" for x in ("ok", "wrong", "failed", "skipped"))
        print(f"{counts} in {time.monotonic() - self._started:.0f} s. Saved {self._path}")
