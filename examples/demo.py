"""The whole path: a layout, a thread's share of it, the kernel that they become, and its result."""

import warnings

import numpy as np

import emit
import pycute
from emit import driver
from pycute import Layout, TiledMMA, gmma_atom, make_identity_tensor, wgmma_atom

print("1. A layout maps coordinates to offsets. This one is how wgmma wants 64-byte rows in shared memory:\n")
pycute.show(gmma_atom("K_SW64", 32))

mma = TiledMMA(wgmma_atom(16, "float16"))
mine = mma.get_slice(37).partition_C(make_identity_tensor((64, 16)))
print(f"\n2. Thread 37 of {mma.atom.name} holds these elements of a 64x16 result:\n   {list(mine)}")
print(f"   In a row-major result they are {mma.get_slice(37).partition_C(Layout((64, 16), (16, 1)))}")

rng = np.random.default_rng(0)
a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((480, 224), (224, 280)))
plan = emit.plan_gemm(a, b)
kernel = plan.kernels[0]
lines = kernel.source[kernel.source.index('extern "C"') :].splitlines()
print(f"\n3. The same layouts give every address in a GEMM for {plan.target}. Its {len(lines)} lines of CUDA begin:\n")
print("\n".join(f"   {line}" for line in lines[:22]))

print(f"\n4. NVRTC compiles it to a cubin of {len(kernel.cubin)} bytes: {kernel.resources}")

with warnings.catch_warnings(action="ignore"):
    d = emit.gemm(a, b)
place = f"on the GPU ({driver.device(None).name})" if driver.available() else "in the simulator, since there is no GPU"
exact = a.astype(np.float64) @ b.astype(np.float64)
error = np.linalg.norm(d - exact) / np.linalg.norm(exact)
print(f"\n5. A 480x280x224 product ran {place}.\n   Relative error against numpy in float64: {error:.1e}")
assert error < 1e-3
