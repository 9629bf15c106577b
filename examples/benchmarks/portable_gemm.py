"""Times the default MmaCores, which use no Hopper-only instruction, against cuBLAS. Needs a GPU and PyTorch."""

import torch

import emit
from emit.bench.timing import compare

SIZE = 4096
COPIES = 2  # At this size one set of operands already overflows the L2 cache.


def race(dtype: torch.dtype, b_major: str, arch: str) -> str:
    a, b, d = torch.randn(3, COPIES, SIZE, SIZE, dtype=dtype, device="cuda")
    b = b.mT if b_major == "column" else b
    expected = a[0] @ b[0]
    error = (emit.gemm(a[0], b[0], out=d[0], arch=arch) - expected).abs().max() / expected.abs().max()
    assert error < 2e-3, error
    sides = {
        "emit": lambda i: emit.gemm(a[i], b[i], out=d[i], arch=arch),
        "cuBLAS": lambda i: torch.mm(a[i], b[i], out=d[i]),
    }
    times, core = compare(sides, COPIES, rounds=8), emit.plan_gemm(a[0], b[0], out=d[0], arch=arch).config
    rate = (8 if dtype.is_complex else 2) * SIZE**3 / times["emit"] / 1e6
    kernel = f"{core.tile} by {core.instruction}, {core.mainloop}"
    return f"{dtype!s:17} B {b_major:6} {kernel:43} {rate:6.1f} TFLOP/s {times['cuBLAS'] / times['emit']:.2f}x cuBLAS"


if __name__ == "__main__":
    print(f"{SIZE}^3 on {torch.cuda.get_device_name()}")
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())  # Without the "a", wgmma is out of reach.
    for dtype in (torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128):
        for b_major in ("column", "row"):
            print(race(dtype, b_major, arch), flush=True)
