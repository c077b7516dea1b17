"""What each GPU architecture offers a kernel."""

import re
from typing import NamedTuple

OLDEST = 75
FIRST_WITH_BFLOAT16 = 80
# From sm_80 on, CUDA keeps this much of a multiprocessor's shared memory for each block.
_RESERVED_SHARED_BYTES = 1024


class Multiprocessor(NamedTuple):
    warps: int
    blocks: int
    shared_kib: int


_MULTIPROCESSORS = {
    75: Multiprocessor(32, 16, 64),
    80: Multiprocessor(64, 32, 164),
    86: Multiprocessor(48, 16, 100),
    87: Multiprocessor(48, 16, 164),
    89: Multiprocessor(48, 24, 100),
    90: Multiprocessor(64, 32, 228),
    100: Multiprocessor(64, 32, 228),
    103: Multiprocessor(64, 32, 228),
    110: Multiprocessor(48, 24, 228),
    120: Multiprocessor(48, 32, 100),
    121: Multiprocessor(48, 32, 100),
}


def capability(arch: str) -> int:
    """90 for ``"sm_90"`` and for ``"sm_90a"``."""
    return int(re.sub(r"\D", "", arch))


def multiprocessor(arch: str) -> Multiprocessor | None:
    return _MULTIPROCESSORS.get(capability(arch))


def reserved_shared_memory(arch: str) -> int:
    return _RESERVED_SHARED_BYTES if capability(arch) > OLDEST else 0


def shared_memory_limit(arch: str) -> int:
    """The bytes that one block may take. An unknown architecture is taken for an sm_86."""
    known = multiprocessor(arch) or _MULTIPROCESSORS[86]
    return known.shared_kib * 1024 - reserved_shared_memory(arch)
