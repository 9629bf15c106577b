"""Times the GEMM of examples/08_hopper_gemm.py against cuBLAS. Needs a Hopper GPU and PyTorch."""

import runpy
from pathlib import Path

import torch

from emit.bench.timing import buffer_sets, compare, random_sets

SIZE = 4096

if __name__ == "__main__":
    multiply = runpy.run_path(str(Path(__file__).parents[1] / "08_hopper_gemm.py"))["multiply"]
    copies = buffer_sets(3 * 2 * SIZE**2)
    a, b, c = (random_sets(copies, (SIZE, SIZE), torch.bfloat16) for _ in range(3))
    multiply(a[0], b[0], c[0])
    torch.testing.assert_close(c[0].float(), a[0].float() @ b[0].float().T, rtol=2**-8, atol=1e-2)
    sides = {"example": lambda i: multiply(a[i], b[i], c[i]), "cuBLAS": lambda i: torch.mm(a[i], b[i].T, out=c[i])}
    times = compare(sides, copies)
    for name, microseconds in times.items():
        print(f"{name:8} {microseconds:6.1f} us {2 * SIZE**3 / microseconds / 1e6:5.0f} TFLOP/s")
    print(f"{times['cuBLAS'] / times['example']:.2f}x cuBLAS at {SIZE}^3 on {torch.cuda.get_device_name()}")
