"""The GEMM for every architecture and type: FMA or mma.sync, as an MmaCore describes it."""

from __future__ import annotations

import contextlib
from typing import TypeVar

import pycute
from emit import dtypes, lang
from emit.kernels.gemm.portable.complex_epilogue import ComplexEpilogue
from emit.kernels.gemm.portable.derivation import Derivation
from emit.kernels.gemm.portable.mainloops import MAINLOOPS, Planes, Product, add_slices
from emit.kernels.gemm.portable.staging import Source, thread_map
from emit.lang import Index, Tensor
from emit.ops import VECTOR_BYTES, kernel
from emit.parts import Epilogue, Partition, TileSchedule
from pycute import Layout, bounds, ceil_div, provable

_Tensor = TypeVar("_Tensor", bound=pycute.Tensor)


@kernel
def gemm(
    A: Planes,
    B: Planes,
    D: Planes,
    epilogue: Epilogue | ComplexEpilogue,
    schedule: TileSchedule,
    *,
    design: Derivation,
    near: bool,
) -> None:
    """D = epilogue(A B^T), for A (M, K, L) and B (N, K, L). Each block makes one tile, or one split of it."""
    core = design.core
    job = schedule.job(lang.block_idx.x, ceil_div(A[0].shape[1], core.tile[2]), core.block_order)
    m, n = (
        lang.let(index, 0, int(bounds(size)[1] - 1) // extent, name=name)
        for index, size, extent, name in zip(job[:2], D[0].shape, core.tile, ("tile_m", "tile_n"), strict=False)
    )
    batch = lang.let(job.result)
    product = Product(design, A, B, job._replace(m=m, n=n, batch=lang.let(job.batch)), near)

    def tile_of(x: _Tensor) -> _Tensor:
        tile: _Tensor = pycute.local_tile(x[None, None, batch], core.tile[:2], (m, n))
        return tile

    multiply_and_store(product, D, epilogue, tile_of)


def multiply_and_store(product: Product, D: Planes, epilogue: Epilogue | ComplexEpilogue, tile_of: Partition) -> None:
    """All of the kernel but where its tiles lie. `tile_of` cuts the block's tile from any tensor shaped like `D`."""
    design, core = product.design, product.design.core
    # Later grids are not let in early, since their blocks would crowd onto the idle SMs.
    lang.wait_for_earlier_grids(spread=True)
    MAINLOOPS[core.mainloop](product)
    if design.slices > 1:
        add_slices(product)

    if isinstance(epilogue, Epilogue) and epilogue.function and design.a.dtype == dtypes.float32 != design.sum_type:
        lang.comment("An epilogue's function of float32 inputs gets float32, however they were summed.")
        product.sums = [product.sums[0].astype(dtypes.float32)]

    by_rows = not provable(D[0].layout.stride[0] == 1)
    sD = _staging_for(D[0], by_rows, product)
    thread, team = design.mma.get_slice(lang.thread_rank()), design.mma.threads // design.slices
    with lang.when(lang.thread_rank() < team) if design.slices > 1 else contextlib.nullcontext():
        # A line of instructions at a time, so that C needs few registers; each line runs the way D is contiguous.
        for line in lang.loop(pycute.size(product.sums[0].layout[1 if by_rows else 2]), unroll=True):
            piece = (None, line, None) if by_rows else (None, None, line)

            def partition(x: _Tensor, piece: tuple[Index | None, ...] = piece) -> _Tensor:
                part: _Tensor = thread.partition_C(tile_of(x))[piece]
                return part

            if isinstance(epilogue, ComplexEpilogue):
                epilogue.store([sums[piece] for sums in product.sums], D, partition)
            elif sD is None:
                epilogue.store(product.sums[0][piece], D[0], partition)
            else:
                results = epilogue.fetch(D[0].shape, partition).apply(product.sums[0][piece], sD.dtype)
                lang.copy(results, thread.partition_C(sD)[piece])
    if sD is not None:
        lang.syncthreads()
        source = Source(sD.dtype, "K" if by_rows else "MN", VECTOR_BYTES // sD.dtype.itemsize)
        copier = thread_map(core.tile[:2], source, design.mma.threads)
        with lang.when(lang.thread_rank() < copier.threads):
            mine = copier.get_slice(lang.thread_rank() % copier.threads).partition_S
            coords = mine(tile_of(pycute.make_identity_tensor(D[0].shape)))
            lang.copy(mine(sD), mine(tile_of(D[0])), where=lang.inside(coords, D[0].shape))


def _staging_for(D: Tensor, by_rows: bool, product: Product) -> Tensor | None:
    """The idle stages, if 16-bit results fit there. Straight from mma.sync's fragments they would half fill sectors."""
    design, (m, n, _) = product.design, product.design.core.tile
    layout = Layout((m, n), (n + 8, 1) if by_rows else (1, m + 8))
    whole_vectors = D.data.align == VECTOR_BYTES and provable(D.layout.stride[by_rows] == 1)
    plain = (design.mma.atom.threads, design.planes, design.slices, D.dtype.itemsize) == (32, 1, 1, 2)
    if not (plain and whole_vectors and 2 * layout.cosize() <= design.shared_bytes):
        return None
    lang.syncthreads()
    return lang.shared(D.dtype, layout, reuse=product.streams[0].shared, name="sD")
