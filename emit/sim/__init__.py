"""The simulator: runs a traced kernel on numpy arrays, and reports what would go wrong on a GPU."""

from emit.sim.estimate import estimate_seconds
from emit.sim.grid import simulate
from emit.sim.traffic import LineTraffic, Report

__all__ = ["LineTraffic", "Report", "estimate_seconds", "simulate"]
