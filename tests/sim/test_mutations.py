"""Deletes each barrier, wait and fence of each library kernel in turn, and expects the simulator to object.

A statement is one instruction at one line of source, with all the copies that tracing made of it. It is needed if any
call in its family goes wrong without it. The calls also run unchanged, which shows that none draws a false report.
"""

import copy
import importlib
import itertools
import linecache
import os
import pkgutil
import re
from dataclasses import replace

import numpy as np
import pytest

import emit
from emit import HopperConfig, MmaCore, ir, sim
from pycute import Layout, make_tensor
from tests.attention import ordering_calls
from tests.products import ordered_products

ORDERING = re.compile(r"sync|barrier_(?!init)|arrive|wait|commit|fence|release")

# Statements that no call can be shown to need: a file, an instruction, and why a GPU wants one such statement there.
ONLY_ON_HARDWARE = [
    ("hopper.py", "barrier_sync", "takes the last arrival, so that no barrier is left half full at exit"),
    ("hopper.py", "wgmma_fence", "precedes dQ, whose registers are new to the simulator but have just held scores"),
    ("kernel.py", "syncthreads", "publishes the Blackwell GEMM's barriers; in one block, TensorMemory's would do too"),
    ("kernel.py", "tcgen05_fence_before", "is in TensorMemory.free, for kernels whose readers have not just fenced"),
]


def ones(*shape, dtype="float16"):
    return np.ones(shape, emit.dtypes.as_dtype(dtype))


def gemm(m, n, k, config, dtype="float16", **options):
    return lambda: emit.gemm(
        ones(m, k, dtype=dtype), ones(n, k, dtype=dtype).T, config=config, backend="sim", **options
    )


def portable(**core):
    # With five K tiles, the copies still in flight at the end are to the stage that split-K's sums then reuse.
    return gemm(32, 32, 160, MmaCore(**{"tile": (32, 32, 32), "warp": (16, 32, 32)} | core), arch="sm_80")


def copy_of(src, dst):
    return lambda: emit.copy(src, dst, backend="sim")


def einsum(subscripts, *shapes, arch="sm_90a"):
    return lambda: emit.einsum(subscripts, *(ones(*shape) for shape in shapes), arch=arch, backend="sim")


def softmax(*shape):
    return lambda: emit.softmax(ones(*shape), backend="sim")


FAMILIES = {
    "hopper": [
        gemm(256, 128, 192, HopperConfig((64, 128), 1, stages=2, slots=1)),
        gemm(512, 64, 192, HopperConfig((128, 64), cluster=(2, 1), stages=2)),
        gemm(192, 131, 128, HopperConfig((64, 128), 1, stages=2, slots=1)),
        gemm(192, 64, 384, HopperConfig((64, 64), 1, stages=2), "float8_e4m3fn"),
        gemm(64, 64, 64, HopperConfig((64, 64), 1, stages=2), c=ones(64)),
        gemm(128, 128, 64, HopperConfig((64, 128), 1, swap=True, stages=2, slots=1)),
        gemm(128, 131, 64, HopperConfig((64, 128), 1, swap=True, stages=2, slots=1)),
        gemm(64, 64, 96, HopperConfig((64, 64), 1, stages=2, depth=2), "float32", math="tf32x3"),
        gemm(8, 64, 256, HopperConfig((64, 8), 1, swap=True, splits=2, slots=0)),
        gemm(64, 32, 256, HopperConfig((64, 32), 1, stages=2, cluster_k=2)),
        einsum("bse,hed->bhsd", (2, 64, 32), (3, 32, 64)),
    ],
    "blackwell": [
        gemm(640, 32, 192, emit.BlackwellConfig((128, 32), stages=2), arch="sm_100a"),
        gemm(768, 32, 192, emit.BlackwellConfig((256, 32), stages=2), arch="sm_100a"),
    ],
    "portable": [
        *(portable(mainloop=name) for name in ("single_stage", "pipelined", "multistage", "preload")),
        *(portable(mainloop=name, warp=(32, 32, 16)) for name in ("pipelined", "multistage", "preload")),
        gemm(1, 3, 2048, None, "float32"),
        *ordered_products.PORTABLE,
        einsum("bse,hed->bhsd", (2, 32, 32), (2, 32, 32), arch="sm_80"),
        einsum("ij->i", (3, 5000)),
    ],
    "copy": [
        copy_of(ones(70, 300).T, ones(300, 70)),
        copy_of(ones(71, 301, dtype="uint8").T, ones(301, 71, dtype="uint8")),
        copy_of(ones(6, 6, 6, 40, dtype="float32"), ones(40, 6, 6, 6, dtype="float32").transpose(2, 1, 3, 0)),
        copy_of(ones(500), ones(500)),
        copy_of(make_tensor(ones(6), Layout(((2, 3),), ((3, 1),))), make_tensor(ones(6), Layout(((3, 2),), ((2, 1),)))),
    ],
    "softmax": [softmax(2, 4096), softmax(1, 40000), softmax(3, 40000)],
    "grouped": ordered_products.GROUPED,
    "quantised": ordered_products.QUANTISED,
    "attention": ordering_calls.FORWARD,
    "attention_backward": ordering_calls.BACKWARD,
}


def launches_of(call, monkeypatch):
    """The arguments of each simulation that a call makes, with its memory as it was beforehand."""
    seen, simulate = [], sim.simulate

    def spy(program, grid, values, **options):
        seen.append((program, grid, fresh(values), options["sms"]))
        return simulate(program, grid, values, **options)

    with monkeypatch.context() as patch, emit.simulated_gpu(sms=2):
        patch.setattr(sim, "simulate", spy)
        call()
    assert seen
    return seen


def fresh(values):
    return dict(zip(values, copy.deepcopy(list(values.values())), strict=True))


def key(statement):
    """What names an ordering statement; None for any other. A loop that spins on a flag is a wait."""
    if isinstance(statement, ir.Op) and ORDERING.search(statement.instruction.name):
        return statement.line, re.sub(r"(_read)?_[0-9]+$", "", statement.instruction.name)
    if isinstance(statement, ir.While):
        names = [op.instruction.name for op in ir.walk(statement.head) if isinstance(op, ir.Op)]
        return (statement.line, "spin") if any("acquire" in name for name in names) else None
    return None


def without(body, doomed):
    kept = [statement for statement in body if key(statement) != doomed]
    parts = [
        {name: without(getattr(s, name), doomed) for name in ("head", "body", "otherwise") if hasattr(s, name)}
        for s in kept
    ]
    return [replace(statement, **inner) for statement, inner in zip(kept, parts, strict=True)]


def survivors(launches):
    """The statements whose deletion no launch notices, and how many statements there are."""
    caught = {}
    for program, grid, values, sms in launches:
        for doomed in dict.fromkeys(filter(None, map(key, ir.walk(program.body)))):
            if not caught.setdefault(doomed, False):
                try:
                    sim.simulate(replace(program, body=without(program.body, doomed)), grid, fresh(values), sms=sms)
                except emit.KernelFault:
                    caught[doomed] = True
    return [statement for statement, noticed in caught.items() if not noticed], len(caught)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_deletion_is_caught(family, monkeypatch):
    if family in ("grouped", "quantised") and not os.environ.get("ALL_VARIANTS"):
        pytest.skip("set ALL_VARIANTS for the slowest families")
    unnoticed, count = survivors(launch for call in FAMILIES[family] for launch in launches_of(call, monkeypatch))
    print(f"{family}: {count - len(unnoticed)} of {count} deletions caught")
    excuses, unexplained = [excuse[:2] for excuse in ONLY_ON_HARDWARE], []
    for line, name in unnoticed:
        if (place := (os.path.basename(line.file), name)) in excuses:
            excuses.remove(place)
        else:
            unexplained.append(f"{line}: {name}: {linecache.getline(*line).strip()}")
    assert count
    assert not unexplained, "\n".join(["needless, or needed only by a call that is not listed:", *unexplained])


def test_every_library_kernel_is_in_a_family(monkeypatch):
    """Every thread-level one, that is. A tile kernel has no barrier of its own to delete: the compiler places them."""
    programs = []
    monkeypatch.setattr(sim, "simulate", lambda program, *_, **__: programs.append(program))
    with emit.simulated_gpu(sms=2):
        for call in itertools.chain(*FAMILIES.values()):
            call()
    traced = {statement.line for program in programs for statement in ir.walk(program.body)}
    packages = (pkgutil.walk_packages(room.__path__, f"{room.__name__}.") for room in (emit.kernels, emit.parts))
    modules = [importlib.import_module(found.name) for found in itertools.chain(*packages)]
    codes = {x.__wrapped__.__code__ for module in modules for x in vars(module).values() if type(x) is emit.Kernel}

    def is_run(code):
        if sum(other.co_name == code.co_name for other in codes) > 1:  # Its lines tell it from its namesakes.
            return any((code.co_filename, number) in traced for _, _, number in code.co_lines())
        return any(program.name == f"{code.co_name}_kernel" for program in programs)

    assert len(codes) > 40
    assert [f"{code.co_filename}: {code.co_name}" for code in codes if not is_run(code)] == []


def test_a_needless_barrier_survives(monkeypatch):
    @emit.kernel
    def cautious(x):
        row = emit.shared(x.dtype, 64)
        row[emit.thread_idx.x] = 0
        emit.syncthreads()
        x[emit.thread_idx.x] = row[63 - emit.thread_idx.x]
        emit.syncthreads()  # needless

    launches = launches_of(lambda: cautious.launch(ones(64), grid=1, block=64, backend="sim"), monkeypatch)
    [(line, _)], count = survivors(launches)
    assert count == 2 and "# needless" in linecache.getline(*line)
