"""What each GPU architecture offers a kernel."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

MAX_THREADS = 1024
MAX_REGISTERS = 255  # for one thread
REGISTER_FILE = 65536  # for one SM
MAX_CLUSTER = 8  # blocks; the largest size that every whole card with clusters accepts
VECTOR_BYTES = 16  # the widest access, and so the most alignment that is worth knowing
MAX_GRID = (2**31 - 1, 65535, 65535)

# These three tables follow the CUDA Programming Guide's table of compute capabilities.
# KiB of shared memory that one block may opt in to.
_SHARED_KIB = {50: 48, 52: 48, 53: 48, 60: 48, 61: 48, 62: 48, 70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163}
_SHARED_KIB |= {88: 99, 89: 99, 90: 227, 100: 227, 101: 227, 103: 227, 107: 227, 110: 227, 120: 99, 121: 99}
# KiB of shared memory on one SM. Later SMs have no more than one block may take.
_SM_SHARED_KIB = {50: 64, 52: 96, 53: 64, 60: 64, 61: 96, 62: 64}
# The most threads and blocks on one SM, where they are not 2048 and 32.
_RESIDENT = {75: (1024, 16), 86: (1536, 16), 87: (1536, 16), 88: (1536, 16), 89: (1536, 24)}
_RESIDENT |= dict.fromkeys((110, 120, 121), (1536, 24))

# A cluster's blocks run within one group of SMs, a GPC. Cards of one model differ in which SMs are switched off. These
# groups give all that the driver answered on one H100 SXM, for clusters of 2, 3, 4 and 8, at 1 and 2 blocks to an SM.
_GROUPS = {132: (18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2)}
_USUAL_GROUP = 16


@dataclass(frozen=True)
class Target:
    """An architecture, such as `sm_80`.

    `specific` is the `a` of `sm_90a`: instructions that no other card has. `family` is the `f` of `sm_100f`:
    instructions that only the later cards of the same major number share. `shared_limit` is the card's own limit on a
    block's shared memory, where that is less than the architecture's.
    """

    sm: int
    specific: bool = False
    family: bool = False
    shared_limit: int | None = None

    def __str__(self) -> str:
        return f"sm_{self.sm}{'a' if self.specific else 'f' if self.family else ''}"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return self.shared_limit or _SHARED_KIB[self._like] * 1024

    @property
    def threads_per_sm(self) -> int:
        return _RESIDENT.get(self._like, (2048, 32))[0]

    def supports(self, since: str) -> bool:
        """Whether code written for `since` runs here. It may name several targets, as in "sm_90a or sm_100f"."""
        return any(self._runs(as_target(name)) for name in since.split(" or "))

    def blocks_per_sm(self, threads: int, shared_bytes: int, registers: int) -> int:
        """How many blocks fit on an SM, each with these threads, this shared memory and these registers a thread."""
        warps = -(-threads // 32)
        most_threads, most_blocks = _RESIDENT.get(self._like, (2048, 32))
        # A warp takes registers 256 at a time, from one quarter of the file.
        by_registers = REGISTER_FILE // 4 // (256 * -(-max(registers, 1) // 8)) * 4 // warps
        reserved = 1024 if self.sm >= 80 else 0  # by the system, for each block
        total = _SM_SHARED_KIB.get(self.sm, 0) * 1024 or self.shared_bytes + reserved
        by_shared = total // max(-(-shared_bytes // 128) * 128 + reserved, 1)
        return min(most_blocks, most_threads // 32 // warps, by_registers, by_shared)

    def _runs(self, needed: Target) -> bool:
        if needed.specific:
            return self.specific and self.sm == needed.sm
        if needed.family:
            return (self.specific or self.family) and self.sm >= needed.sm and self.sm // 10 == needed.sm // 10
        return self.sm >= needed.sm

    @property
    def _like(self) -> int:
        """The architecture in the tables whose limits hold here: this one, or else the last before it."""
        return max((sm for sm in _SHARED_KIB if sm <= self.sm), default=min(_SHARED_KIB))


@functools.cache
def as_target(arch: str | Target) -> Target:
    """The architecture with this name.

    >>> as_target("sm_90a").supports("sm_80"), as_target("sm_100").supports("sm_90a")
    (True, False)
    >>> [as_target(name).supports("sm_100f") for name in ("sm_103a", "sm_103", "sm_120f")]
    [True, False, False]
    """
    if isinstance(arch, Target):
        return arch
    match = re.fullmatch(r"(?:sm_?)?([0-9]{2,3})([af]?)", str(arch).strip().lower())
    sm, suffix = (int(match[1]), match[2]) if match else (0, "")
    # From sm_100 on, new cards take numbers between the known ones.
    if (sm < 100 and sm not in _SHARED_KIB) or sm < {"": 0, "a": 90, "f": 100}[suffix]:
        known = ", ".join(f"sm_{sm}" for sm in _SHARED_KIB)
        raise ValueError(f"unknown architecture {arch!r}; choose sm_90a, sm_100a, sm_100f or one of {known}")
    return Target(sm, suffix == "a", suffix == "f")


def resident_clusters(sms: int, size: int, blocks_per_sm: int = 1) -> int:
    """How many clusters of `size` blocks run at once on a simulated GPU, whose SMs each hold `blocks_per_sm`.

    >>> [resident_clusters(132, size) for size in (1, 2, 4, 8)], resident_clusters(7, 8, blocks_per_sm=2)
    ([132, 66, 30, 15], 0)
    >>> resident_clusters(132, 3), [resident_clusters(132, size, 2) for size in (2, 3, 4, 8)]
    (39, [132, 79, 62, 30])
    """
    if size > 1:
        blocks_per_sm = min(blocks_per_sm, 8)  # An SM holds no more blocks than this that belong to clusters.
    groups = _GROUPS.get(sms, (_USUAL_GROUP,) * (sms // _USUAL_GROUP) + (sms % _USUAL_GROUP,))
    return sum(group * blocks_per_sm // size for group in groups if group >= size)
