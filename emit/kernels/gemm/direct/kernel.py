"""The kernel for a matrix times a few vectors: each thread sums its share of K, and then the threads add theirs up."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import pycute
from emit import lang
from emit.lang import Index, Tensor
from emit.ops import VECTOR_BYTES, kernel
from emit.parts import BlockSwizzle, Epilogue, TileSchedule
from pycute import Layout, ceil_div, composition, idx2crd, local_tile, make_identity_tensor, make_ordered_layout

_Tensor = TypeVar("_Tensor", bound=pycute.Tensor)


class Dealing(NamedTuple):
    """How a block's threads share its tile of the matrix. Pairs are along N and K."""

    rows: int  # the vectors, of which every thread takes all
    threads: tuple[int, int]
    values: tuple[int, int]  # of each thread
    major: str  # Neighbouring threads, and each one's loads, lie along "K", or along N for "MN".

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.rows, self.threads[0] * self.values[0], self.threads[1] * self.values[1]


@kernel
def times_vectors(
    X: Tensor,
    W: Tensor,
    D: Tensor,
    epilogue: Epilogue,
    schedule: TileSchedule,
    *,
    dealing: Dealing,
    order: BlockSwizzle,
) -> None:
    """D[m, n, l] = epilogue(sum over k of X[m, k, l] * W[n, k, l]). Each block makes one tile, or one split of it."""
    (rows, columns, depth), by_k = dealing.tile, dealing.major == "K"
    job = schedule.job(lang.block_idx.x, ceil_div(W.shape[1], depth), order)
    m, n, batch, result = (lang.let(x, 0) for x in (job.m, job.n, job.batch, job.result))
    ranks, vector = (1, 0) if by_k else (0, 1), VECTOR_BYTES // W.dtype.itemsize
    places = pycute.right_inverse(make_ordered_layout(dealing.threads, ranks))
    thread_n, thread_k = idx2crd(places(lang.thread_idx.x), dealing.threads)
    along_m = _dealt(rows, 1, 1), 0
    along_n = _dealt(columns, dealing.threads[0], 1 if by_k else vector), thread_n
    along_k = _dealt(depth, dealing.threads[1], vector if by_k else 1), thread_k

    def load(operand: Tensor, place: tuple[Index, Index], mode: tuple[Layout, Index], ranks: tuple[int, int]) -> Tensor:
        identity = make_identity_tensor(operand.shape)
        mine = _share(operand[None, None, batch], place, mode, along_k)
        inside = lang.inside(_share(identity[None, None, batch], place, mode, along_k), operand.shape)
        held = lang.registers(operand.dtype, make_ordered_layout(mine.shape, ranks))
        lang.copy(mine, held, where=inside)
        return held

    sums = lang.full((rows, dealing.values[0]), 0, W.dtype)
    lang.wait_for_earlier_grids()
    lang.release_later_grids()
    for step in lang.loop(job.first, job.first + job.steps, unroll=1):
        w, x = load(W, (n, step), along_n, ranks), load(X, (m, step), along_m, (1, 0))
        partial = lang.full(sums.shape, 0, W.dtype)  # Short sums round less than one long one.
        for k in lang.loop(dealing.values[1], unroll=True):
            down = composition(x[:, k], Layout(sums.shape, (1, 0)))
            across = composition(w[:, k], Layout(sums.shape, (0, 1)))
            partial[:] = lang.fma(down, across, partial)
        sums += partial

    lang.comment("The sums of the threads along K are the layers of one tile.")
    by_thread = composition(Layout(dealing.threads, (sums.numel, rows * columns)), places)
    layers = (rows, columns, dealing.threads[1]), pycute.make_layout(by_thread, Layout(sums.numel))
    total = lang.reduce(composition(sums, Layout((*sums.shape, 1))), "sum", 2, over=layers)
    with lang.when(thread_k == 0):
        epilogue.store(total[:, :, 0], D, lambda x: _share(x[None, None, result], (m, n), along_m, along_n))


def _dealt(extent: int, threads: int, vector: int) -> Layout:
    """(thread, value) along one mode of a tile, where the threads take vectors in turn."""
    return Layout((threads, (vector, extent // threads // vector)), (vector, (1, threads * vector)))


def _share(matrix: _Tensor, place: tuple[Index, Index], *modes: tuple[Layout, Index]) -> _Tensor:
    """A thread's elements of one tile, given how each mode is dealt and the thread's place along it."""
    layouts, (first, second) = zip(*modes, strict=True)
    tile = local_tile(matrix, tuple(map(pycute.size, layouts)), place)
    share: _Tensor = composition(tile, layouts)[(first, None), (second, None)]
    return share
