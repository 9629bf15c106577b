"""Times the direct mainloop's choice beside other tiles and splits, and the portable kernel. It needs PyTorch.

Run `python -m calibration.direct`. The thresholds in `direct/plan.py` are read from such timings, and are not a fit.
"""

from __future__ import annotations

import torch

import emit
from calibration.cases import Case, configs, on_card
from emit import ops
from emit.kernels.gemm.direct import plan as direct

MATRICES = [(64, 32768), (240, 38496), (384, 8192), (768, 768), (1296, 4272), (4096, 4096), (8192, 128), (32000, 512)]
MATRICES += [(16, 2**22)]


def race(case: Case) -> None:
    m, n, k = case.shape
    a, b = torch.randn(m, k, device="cuda"), torch.randn(n, k, device="cuda").T
    b = b if case.majors == "KK" else b.contiguous()
    others = on_card(case.arch, lambda builder: [*direct.neighbours(case.problem(builder), builder.sms)])
    for core in (emit.plan_gemm(a, b).config, *others, configs("portable", case)[0]):
        timed = ops.time(emit.gemm, a, b, config=core).microseconds
        print(f"{m}x{n}x{k} {case.majors}: {timed:.1f} us, {core}", flush=True)


if __name__ == "__main__":
    for rows, majors in ((1, "KK"), (2, "KK"), (4, "KK"), (1, "KN")):
        for shape in MATRICES:
            race(Case((rows, *shape), "float32", majors))
