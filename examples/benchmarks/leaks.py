"""Make 100,000 calls with changing pointers and sizes, and check that host and device memory stay flat.

Needs a GPU and PyTorch, on Linux. There are more sizes than the plan cache holds, so it is always evicting.
"""

import gc
import itertools
import os
import random
from pathlib import Path

import numpy as np
import torch

import emit

ROUNDS, CALLS, SIZES = 10, 10_000, 2000


def mebibytes():
    gc.collect()
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20, (
        total - free
    ) / 2**20


random.seed(0)
rows = torch.ones(SIZES + 64, 256, dtype=torch.float16, device="cuda")
b, host = torch.ones(256, 128, dtype=torch.float16, device="cuda"), np.ones((64, 64), np.float16)
sizes, readings = itertools.cycle(range(1, SIZES + 1)), []
for done in range(CALLS, ROUNDS * CALLS + 1, CALLS):
    for _ in range(CALLS // 100):
        for m in itertools.islice(sizes, 7):
            k = 256 if m % 2 else 99  # The latter needs scratch.
            for start in random.sample(range(64), 14):
                result = emit.gemm(rows[start : start + m, -k:], b[:k])
        emit.gemm(host, host)
        emit.gemm(emit.to_device(host), emit.to_device(host))
    assert result.eq(k).all()
    readings.append(mebibytes())
    print(f"{done:7} calls: host {readings[-1][0]:7.1f} MiB, device {readings[-1][1]:7.1f} MiB", flush=True)

growth = np.subtract(readings[-1], readings[ROUNDS // 2 - 1])
print(f"growth over the second half: host {growth[0]:.1f} MiB, device {growth[1]:.1f} MiB")
assert growth.max() < 8
