"""Questions about how threads meet a layout: who holds what, what an access costs, and how to make it cheaper."""

from pycute.analysis.accesses import PATTERNS, Access
from pycute.analysis.hardware import count_sectors, count_wavefronts, wavefronts
from pycute.analysis.ownership import owners, thread_elements
from pycute.analysis.swizzle_search import SwizzleReport, find_swizzle
from pycute.analysis.traffic import BankReport, Collision, SectorReport, bank_conflicts, sectors
from pycute.analysis.vectors import VectorReport, widest_vector

__all__ = [
    "PATTERNS",
    "Access",
    "BankReport",
    "Collision",
    "SectorReport",
    "SwizzleReport",
    "VectorReport",
    "bank_conflicts",
    "count_sectors",
    "count_wavefronts",
    "find_swizzle",
    "owners",
    "sectors",
    "thread_elements",
    "wavefronts",
    "widest_vector",
]
