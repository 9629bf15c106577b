"""`emit.autotune`: the tuner, for a GEMM."""

from __future__ import annotations

from emit import ops
from emit.kernels.gemm.families import Config
from emit.kernels.gemm.matmul import gemm


def autotune(
    a: object, b: object, c: object = None, *, candidates: int = 32, progress: bool = True, **options: object
) -> Config:
    """Find the fastest configuration for `gemm(a, b, c, **options)`, remember it on disk, and return it.

    Later calls with these types, shapes, strides and kinds of epilogue on this model of GPU use it, in any process.
    The timing runs on arrays of its own: the arguments, `out` included, are not written.
    """
    if options.pop("config", None) is not None:
        raise ValueError("autotune picks a config by timing a GPU, so it cannot be given one")
    best: Config = ops.tune(gemm, a, b, c, candidates=candidates, progress=progress, **options)
    return best
