"""The Hopper GEMM: a producer warp feeds a ring of shared-memory stages by TMA, and warpgroups multiply by wgmma."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from emit import lang
from emit.kernels.gemm.hopper.config import TILE_K_BYTES, HopperConfig
from emit.kernels.gemm.hopper.shares import Shares
from emit.lang import Index, Tensor
from emit.ops import kernel
from emit.parts import BlockSwizzle, Epilogue, Job, Multiply, Ring, TileSchedule, TileStore, TmaLoader
from pycute import ceil_div

FUNCTION_REGISTERS = 32  # left for an epilogue's function to work in
WARMED_STEPS = 6  # of a block's first tile; more only delay its real loads
ORDER = BlockSwizzle("column", 8)  # Blocks that run together then share operands in L2.

_Loader = TypeVar("_Loader", bound=TmaLoader)


@kernel
def hopper_gemm(
    A: tuple[Tensor, ...],
    B: tuple[Tensor, ...],
    D: Tensor,
    epilogue: Epilogue,
    schedule: TileSchedule,
    *,
    config: HopperConfig,
    multiply: type[Multiply],
    signs: tuple[int, ...],
    holding: int,
) -> None:
    """D[m, n, l] = epilogue(sum over terms t, and over k, of signs[t] * A[t][m, k, l] * B[t][n, k, l]).

    A real product has one term, and each plane of a complex product has two. Blocks are persistent, and `holding`
    registers of each consumer keep results back until the next tile has begun.
    """
    tile_m, tile_n = config.tile
    tile_k = config.depth * TILE_K_BYTES // A[0].dtype.itemsize
    cluster = (*config.cluster, config.cluster_k)
    terms = [
        (TmaLoader(a, (tile_m, tile_k), cluster, 1), TmaLoader(b, (tile_n, tile_k), cluster, 0))
        for a, b in zip(A, B, strict=True)
    ]
    sizes = A[0].shape[0], B[0].shape[0], A[0].shape[1]
    store = functools.partial(TileStore, D)
    mainloop(terms, store, sizes, epilogue, schedule, config=config, multiply=multiply, signs=signs, holding=holding)


def mainloop(
    terms: Sequence[tuple[_Loader, _Loader]],
    make_store: Callable[..., TileStore],
    sizes: tuple[Index, Index, Index],
    epilogue: Epilogue,
    schedule: TileSchedule,
    *,
    config: HopperConfig,
    multiply: type[Multiply],
    signs: tuple[int, ...],
    holding: int,
    starting: Callable[[_Loader, tuple[Index, ...]], TmaLoader] = lambda loader, place: loader,
) -> None:
    """All of the kernel but where its tiles lie. `sizes` are M, N and K; `make_store` is `TileStore`, given its `D`.

    `starting` gives what stands in for a loader through the steps of one tile, from a place on.
    """
    roles, (tile_m, tile_n) = config.roles, config.tile
    tile_k = config.depth * TILE_K_BYTES // terms[0][0].dtype.itemsize
    assert config.stages is not None
    ring = Ring(terms[0], config.stages, roles)
    shares = Shares(ring, config)
    lang.publish_mbarriers()
    plan = ceil_div(sizes[2], tile_k), config.block_order or ORDER, (*config.cluster, config.cluster_k)

    with roles.producer() as warp, lang.when(warp == 0), lang.when(lang.elect()):
        for job in schedule.jobs(*plan):
            # TMA fills rows past the end slowly, so a tile that only completes a cluster loads its neighbour's instead.
            m = lang.let(lang.minimum(job.m, ceil_div(sizes[0], tile_m) - 1), 0)
            n = lang.let(lang.minimum(job.n, ceil_div(sizes[1], tile_n) - 1), 0)
            batch = lang.let(job.batch)
            with lang.when(job.is_first):
                lang.comment("The kernel before may still be writing, but L2 is coherent, so it can be warmed already.")
                warm(terms[0], ring, job._replace(m=m, n=n, batch=batch))
                lang.wait_for_earlier_grids()
                lang.release_later_grids()
            walks = [(starting(a, (m, job.first, batch)), starting(b, (n, job.first, batch))) for a, b in terms]
            for k in lang.loop(job.steps, unroll=1):
                for loaders in walks:
                    ring.load((m, job.first + k, batch), (n, job.first + k, batch), loaders=loaders)
        ring.drain()

    # Consumers touch global memory only after a stage has landed, so the producer's wait for earlier grids covers them.
    with roles.consumer() as me:
        product = multiply(ring, me)
        spare = holding - FUNCTION_REGISTERS * (epilogue.function is not None)
        store = make_store(shares.tile, me, slots=config.slots, spare=spare)

        def advance(sums: Tensor, k: Index) -> None:
            for term, sign in enumerate(signs):
                product.add(sums, len(signs) * k + term, negate=sign < 0)

        for job in schedule.jobs(*plan):
            sums = product.start()
            for k in store.catching_up(job.steps):
                advance(sums, k)
            # The tensor cores are busy now, so this is the time for slow divisions and loads.
            place = store.locate((job.m, shares.column(job.n), job.result))
            fetched = store.prefetch(epilogue, place, config.free_registers - multiply.registers(tile_n, config.depth))
            for k in lang.loop(store.early_steps, job.steps, unroll=1):
                advance(sums, k)
            product.finish()
            store.write(shares.add_up(sums, me), place, fetched)
        store.finish()


def warm(loaders: Sequence[TmaLoader], ring: Ring, job: Job, chosen: lang.Condition | bool = True) -> None:
    """Blocks that will read the same rows prefetch a step each: asking twice is slower than not asking."""
    for loader, stages, rows, reader in zip(loaders, ring.tiles[:2], (job.m, job.n), (job.n, job.m), strict=True):
        k = reader // loader.sharers
        with lang.when((k < lang.minimum(job.steps, WARMED_STEPS)) & chosen):
            loader.prefetch((rows, job.first + k, job.batch), stages[None, None, 0])
