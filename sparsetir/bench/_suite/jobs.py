"""What the suite checks and times."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from sparsetir.bench._results import Row

_HALVES = ("float16", "bfloat16")
_DTYPES = ("float32", *_HALVES)
_DETERMINISTIC = {"deterministic": True}
_BOTH: tuple[dict[str, Any], ...] = ({}, _DETERMINISTIC)


@dataclass(frozen=True)
class Job:
    """One job with one right result. Each variant is another plan for it."""

    operator: str
    structure: str
    dtype: str
    # The plan's keywords.
    settings: dict[str, Any]
    # Changes to the plan: "format", "deterministic", and entries of its config.
    variants: tuple[dict[str, Any], ...] = ({},)
    # How many of the tuner's candidates are variants too.
    candidates: int = 0
    # Whether the job is the forward pass and then every input's gradient.
    backward: bool = False
    # Whether the call's optional inputs are given.
    all_inputs: bool = False
    # A large job is also timed.
    is_large: bool = False
    tag: str = field(default="", kw_only=True)

    @property
    def choices(self) -> list[dict[str, Any]]:
        """The variants, and then places in the tuner's list, from 0 to 1."""
        places = (k / max(self.candidates - 1, 1) for k in range(self.candidates))
        return [*self.variants, *({"candidate": round(place, 2)} for place in places)]

    @property
    def name(self) -> str:
        passes, size = "backward" * self.backward, "large" if self.is_large else "small"
        words = (self.operator, self.structure, self.tag, self.dtype, passes, size)
        return "-".join(filter(None, words))

    @property
    def title(self) -> str:
        return f"{self.operator}, both passes" if self.backward else self.operator


def labels_of(job: Job, variant: dict[str, Any]) -> dict[str, str | int]:
    changes = " ".join(f"{name}={value}" for name, value in variant.items())
    return {"case": job.name, "variant": changes or "default"}


def row_of(job: Job, number: int, status: str, cause: str | None = None) -> Row:
    """For a variant that gave no result."""
    return Row(job.title, labels_of(job, job.choices[number]), status, cause)


def all_jobs() -> list[Job]:
    """The small ones come first. Each large one has a small twin."""
    listed = [*_spmm(), *_sddmm(), *_attention(), *_rgcn(), *_grids(), *_per_head()]
    small = [replace(job, is_large=False) for job in listed]
    return small + [job for job in listed if job.is_large]


def _formats(*names: str) -> tuple[dict[str, Any], ...]:
    return tuple({"format": name} for name in names)


def _trained(job: Job, **changes: Any) -> Job:
    return replace(job, **{"backward": True, "all_inputs": True, "is_large": False, **changes})


def _spmm() -> Iterator[Job]:
    by_row = ({}, *_formats("csr", "segments", "hyb"))
    plain = Job("spmm", "graph", "float32", {"feat": 128}, by_row, is_large=True)
    fixed = (_DETERMINISTIC, {"format": "hyb", **_DETERMINISTIC})
    yield replace(plain, variants=by_row + fixed, candidates=8)
    yield replace(plain, dtype="float16")
    yield replace(plain, dtype="bfloat16", is_large=False)
    yield replace(plain, settings={"feat": 19}, is_large=False, tag="odd")
    yield _trained(plain, structure="subgraph", variants=({},), is_large=True)
    yield _trained(plain, dtype="float16", variants=_BOTH)
    for reduce in ("mean", "max"):
        yield _trained(plain, settings={"feat": 128, "reduce": reduce}, tag=reduce)
    for dtype in _DTYPES:
        tiled = Job("spmm", "blocks", dtype, {"feat": 256}, is_large=dtype != "bfloat16")
        yield replace(tiled, variants=_formats("bsr", "dbsr"))
        yield replace(tiled, structure="pruned", variants=({}, *_formats("srbcrs")))
    yield _trained(tiled, dtype="float16", variants=_formats("bsr"))


def _sddmm() -> Iterator[Job]:
    plain = Job("sddmm", "graph", "float32", {"feat": 128}, is_large=True)
    yield replace(plain, candidates=6)
    yield replace(plain, dtype="float16")
    yield _trained(plain, structure="subgraph", is_large=True)
    for dtype in _DTYPES:
        is_large = dtype != "bfloat16"
        yield Job("sddmm", "blocks", dtype, {"feat": 256}, _formats("bsr"), is_large=is_large)


def _attention() -> Iterator[Job]:
    sizes = {"heads": 4, "kv_heads": 2, "head_dim": 64}
    for dtype in _DTYPES:
        is_large = dtype != "bfloat16"
        plain = Job("attention", "window", dtype, sizes, candidates=is_large, is_large=is_large)
        yield from [plain] * is_large
        yield _trained(plain, is_large=is_large)


def _rgcn() -> Iterator[Job]:
    plain = Job("rgcn", "relations", "float32", {"c_in": 64, "c_out": 64}, _BOTH, is_large=True)
    yield plain
    yield replace(plain, dtype="float16", variants=({},))
    yield replace(plain, dtype="bfloat16", variants=({},), is_large=False)
    yield _trained(plain)
    yield _trained(plain, dtype="float16", variants=({},))


def _grids() -> Iterator[Job]:
    channels = {"c_in": 64, "c_out": 64}
    in_place = {**channels, "kernel_size": 3, "submanifold": True}
    plain = Job("conv", "cloud", "float32", in_place, is_large=True)
    yield replace(plain, variants=_BOTH)
    yield replace(plain, dtype="float16")
    yield replace(plain, dtype="bfloat16", is_large=False)
    yield _trained(plain, is_large=True)
    yield _trained(plain, dtype="float16", is_large=True)
    for tag, settings in {
        "strided": {**channels, "kernel_size": 2, "stride": 2},
        "depthwise": {**in_place, "groups": 64},
        "pointwise": {**in_place, "kernel_size": 1, "activation": "silu"},
    }.items():
        variants = _BOTH if tag == "strided" else ({},)
        yield _trained(plain, settings=settings, variants=variants, tag=tag)
    for mode, dtype in (("max", "float32"), ("avg", "float16")):
        settings = {"channels": 128, "kernel_size": 2, "stride": 2, "mode": mode}
        pool = Job("pool", "cloud", dtype, settings, is_large=True, tag=mode)
        yield from (pool, _trained(pool))


def _per_head() -> Iterator[Job]:
    for dtype, pairing in (("float32", "neox"), ("bfloat16", "interleaved")):
        softmax = Job("softmax", "subgraph", dtype, {"heads": 8}, is_large=True)
        sizes = {"heads": 8, "head_dim": 128, "rope_dim": 96, "pairing": pairing}
        rope = Job("rope", "sequences", dtype, sizes, is_large=True)
        yield from (softmax, _trained(softmax), rope, _trained(rope))
    settings = {"heads": 8, "channels": 32, "slope": 0.25}
    gat = Job("gat", "subgraph", "float32", settings, is_large=True)
    yield from (gat, _trained(gat, all_inputs=False, is_large=True))
    for dtype in ("float32", "float16"):
        yield _trained(gat, dtype=dtype, tag="weights")
