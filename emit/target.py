"""What each GPU architecture offers a kernel."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

MAX_THREADS = 1024
MAX_REGISTERS = 255  # for one thread
REGISTER_FILE = 65536  # for one SM
MAX_CLUSTER = 8  # blocks; the largest size that every card with clusters accepts
MAX_GRID = (2**31 - 1, 65535, 65535)

# KiB of shared memory that one block may opt in to (CUDA Programming Guide, compute capabilities).
_SHARED_KIB = {50: 48, 52: 48, 53: 48, 60: 48, 61: 48, 62: 48, 70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163}
_SHARED_KIB |= {88: 99, 89: 99, 90: 227, 100: 227, 101: 227, 103: 227, 107: 227, 110: 227, 120: 99, 121: 99}


@dataclass(frozen=True)
class Target:
    """An architecture, such as `sm_80`. `specific` is the `a` of `sm_90a`: instructions that later cards lack."""

    sm: int
    specific: bool = False

    def __str__(self) -> str:
        return f"sm_{self.sm}{'a' if self.specific else ''}"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return _SHARED_KIB.get(self.sm, 99) * 1024

    def supports(self, since: str) -> bool:
        """Whether code written for `since` runs here."""
        needed = as_target(since)
        return self == needed if needed.specific else self.sm >= needed.sm


@functools.cache
def as_target(arch: str | Target) -> Target:
    """The architecture with this name.

    >>> as_target("sm_90a").supports("sm_80"), as_target("sm_100").supports("sm_90a")
    (True, False)
    """
    match = re.fullmatch(r"(?:sm_?)?([0-9]{2,3})(a?)", str(arch).strip().lower())
    sm = int(match[1]) if match else 0
    if not match or (sm not in _SHARED_KIB and sm < max(_SHARED_KIB)) or (match[2] and sm < 90):
        known = ", ".join(f"sm_{sm}" for sm in _SHARED_KIB)
        raise ValueError(f"unknown architecture {arch!r}; choose sm_90a or one of {known}")
    return Target(sm, bool(match[2]))
