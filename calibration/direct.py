"""Times the direct mainloop's choice beside other tiles and splits, and the portable kernel. It needs PyTorch.

Run `python -m calibration.direct`. The thresholds in `direct/plan.py` are read from such timings, and are not a fit.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

import emit
from calibration.cases import Case, configs
from emit import ops

MATRICES = [(64, 32768), (240, 38496), (384, 8192), (768, 768), (1296, 4272), (4096, 4096), (8192, 128), (32000, 512)]


def neighbours(core: emit.MmaCore) -> Iterator[emit.MmaCore]:
    rows, columns, depth = core.tile
    yield from (replace(core, splits=splits) for splits in {1, 2 * core.splits, -(-core.splits // 2)} - {core.splits})
    for sides in ((2 * columns, depth), (2 * columns, depth // 2), (columns // 2, 2 * depth), (columns, depth // 2)):
        with contextlib.suppress(ValueError):
            yield replace(core, tile=(rows, *sides))


def race(case: Case) -> None:
    m, n, k = case.shape
    a, b = torch.randn(m, k, device="cuda"), torch.randn(n, k, device="cuda").T
    b = b if case.majors == "KK" else b.contiguous()
    chosen = emit.plan_gemm(a, b).config
    for core in (chosen, *neighbours(chosen), configs("portable", case)[0]):
        with contextlib.suppress(ValueError):  # Not every neighbour makes whole warps.
            timed = ops.time(emit.gemm, a, b, config=core).microseconds
            print(f"{m}x{n}x{k} {case.majors}: {timed:.1f} us, {core}", flush=True)


if __name__ == "__main__":
    for rows, majors in ((1, "KK"), (2, "KK"), (4, "KK"), (1, "KN")):
        for shape in MATRICES:
            race(Case((rows, *shape), "float32", majors))
