"""Names the hardware and the software."""

import importlib.metadata
import os
import platform

from sparsetir.runtime import hardware


def processor() -> str:
    return hardware.processor().get("model name") or platform.machine()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
