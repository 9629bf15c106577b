"""Operators: functions of arrays that allocate results and scratch, launch kernels, and can be tuned.

The library's own functions are built from these names alone. docs/operators.md teaches them.
"""

from emit.arrays.view import MAX_INDEX32, Scalar, View
from emit.ops.operators import Operator, operator, plan, tunable
from emit.ops.timing import Timing, time
from emit.ops.tuner import tune
from emit.runtime.dispatch import run
from emit.runtime.jit import kernel
from emit.runtime.launch import Launch
from emit.runtime.plan import Builder, Plan
from emit.target import MAX_CLUSTER, MAX_REGISTERS, MAX_THREADS, REGISTER_FILE, VECTOR_BYTES, Target, as_target

__all__ = [
    "MAX_CLUSTER",
    "MAX_INDEX32",
    "MAX_REGISTERS",
    "MAX_THREADS",
    "REGISTER_FILE",
    "VECTOR_BYTES",
    "Builder",
    "Launch",
    "Operator",
    "Plan",
    "Scalar",
    "Target",
    "Timing",
    "View",
    "as_target",
    "kernel",
    "operator",
    "plan",
    "run",
    "time",
    "tunable",
    "tune",
]
