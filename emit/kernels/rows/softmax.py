"""`emit.softmax`: a row is read once if a cluster's registers or shared memory hold it, and otherwise twice."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

import pycute
from emit import dtypes, lang, ops
from emit.kernels.rows.shapes import check_floats, working_type
from emit.lang import Condition, Index, Tensor
from emit.ops import MAX_CLUSTER, MAX_THREADS, Builder, View, kernel
from pycute import Layout, bounds, ceil_div, local_tile, make_identity_tensor

_Tensor = TypeVar("_Tensor", bound=pycute.Tensor)
LEAST_THREADS = 128  # in a block, which takes several rows if they are short
LEAST_PEELED = 8192  # From this length a block has one row, and unaligned ones are worth splitting at their vectors.
WIDENED_BYTES = 128  # of a row in each thread: half of the registers that a full block allows
KEPT_BYTES = 64 * 1024  # of a long row in each block, where a cluster has enough blocks
_MOST_VALUES = 128
_SPARE_BYTES = 2048  # of shared memory, for the reductions and the system


@dataclass(frozen=True)
class SoftmaxConfig:
    """A `config` for `emit.softmax`: `blocks` share a row, each with `threads` that hold `values` of it at a time."""

    blocks: int  # of a cluster, which share a row
    threads: int  # of each block, for each row
    values: int  # that each thread holds in a turn


def softmax(
    x: object,
    *,
    out: object = None,
    config: SoftmaxConfig | None = None,
    arch: str | None = None,
    stream: object = None,
    backend: str = "auto",
) -> Any:
    """`exp(x) / exp(x).sum(-1, keepdims=True)`, without overflow, for floats of 16 bits or more. `out` may be `x`.

    >>> softmax(np.array([[1e4, 1e4], [0, -np.inf]], np.float32), backend="sim")
    array([[0.5, 0.5],
           [1. , 0. ]], dtype=float32)
    """
    return ops.run(plan_softmax, (x, out), (), {"config": config}, stream, backend, arch)


def plan_softmax(builder: Builder, x: View, out: View | None, *, config: SoftmaxConfig | None = None) -> View:
    if x is None:
        raise TypeError("x must be an array, not None")
    check_floats(x=x, out=out)
    if not x.ndim:
        raise ValueError("softmax is over the last axis, and x has none")
    if out is not None and out.shape != x.shape:
        raise ValueError(f"out must have x's shape, {x.shape}, but it has {out.shape}")
    builder.allow_alias(x, out)
    result = out = out or builder.output(x.shape, x.dtype)
    if not x.size:
        return result
    length = x.shape[-1]
    rows, flat_x, flat_out = x.size // length, x.try_reshape(-1, length), out.try_reshape(-1, length)
    if flat_x and flat_out:
        x, out = flat_x, flat_out
    vector, flat_length = _vector(x, out), None
    flat_x, flat_out = x.try_reshape(-1), out.try_reshape(-1)
    if length >= LEAST_PEELED and flat_x and flat_out and _vector(flat_x, flat_out) > vector:
        x, out, vector, flat_length = flat_x, flat_out, _vector(flat_x, flat_out), length
    most_blocks = next((x for x in (MAX_CLUSTER, 4, 2) if builder.target.sm >= 90 and builder.resident_clusters(x)), 1)
    config = config or builder.choose(lambda: _configs(length, vector, x.itemsize, most_blocks))
    _check(config, vector, most_blocks, flat_length is not None)
    builder.config, blocks, threads, values = config, config.blocks, config.threads, config.values
    block = max(threads, LEAST_THREADS)
    chunk = Layout((threads, (vector, values // vector)), (vector, (1, vector * threads)))
    grid = blocks * ceil_div(rows, block // threads)
    launch = functools.partial(builder.launch, grid=grid, block=block, cluster=blocks, chunk=chunk)
    if (turns := ceil_div(length, blocks * threads * values)) == 1:
        launch(softmax_in_registers, x.T, out.T, flat_length)
    else:
        keeps = builder.target.sm >= 80 and vector * x.itemsize >= 4
        keeps &= turns * block * values * x.itemsize <= builder.target.shared_bytes // 2 - _SPARE_BYTES
        launch(softmax_in_two_passes, x.T, out.T, flat_length, kept=turns * keeps)
    return result


def _vector(*views: View) -> int:
    return min(max(1, view.alignment // view.itemsize) if view.strides[-1] == 1 else 1 for view in views)


def _configs(length: int, vector: int, itemsize: int, most_blocks: int) -> Iterator[SoftmaxConfig]:
    """The likeliest, and then its neighbours."""
    yield (usual := _usual(length, vector, itemsize, most_blocks))
    widened = WIDENED_BYTES // max(4, itemsize)
    for blocks in sorted({min(most_blocks, x) for x in (usual.blocks, 2 * usual.blocks, ceil_div(usual.blocks, 2))}):
        for threads in (usual.threads * x // 4 for x in (4, 2, 8, 1, 16)):
            if (LEAST_THREADS if blocks > 1 or length >= LEAST_PEELED else 1) <= threads <= MAX_THREADS:
                config = _holding(length, vector, blocks, threads)
                if config.values <= widened * (4 + (threads < MAX_THREADS)) // 4:
                    yield config
    if length >= LEAST_PEELED:
        for blocks in sorted({min(most_blocks, ceil_div(length * itemsize, x * KEPT_BYTES // 2)) for x in (1, 2, 3)}):
            yield from (SoftmaxConfig(blocks, threads, widened // 2) for threads in (256, 512))


def _usual(length: int, vector: int, itemsize: int, most_blocks: int) -> SoftmaxConfig:
    widened = WIDENED_BYTES // max(4, itemsize)
    if length > MAX_THREADS // 2 * widened:  # With several blocks to an SM, one loads while another waits.
        blocks = min(most_blocks, _power_of_two(ceil_div(length * itemsize, KEPT_BYTES)))
        if length * itemsize > 3 * blocks * KEPT_BYTES // 2 and length <= blocks * MAX_THREADS * widened:
            return _holding(length, vector, blocks, MAX_THREADS)  # Shared memory has no room for two such blocks.
        return SoftmaxConfig(blocks, 256 if length * itemsize <= blocks * KEPT_BYTES * 7 // 8 else 512, widened // 2)
    # Short rows get a thread for each 16 bytes, up to a warp, so that a warp's accesses stay side by side.
    # A few more values are better than twice the threads.
    wanted = max(min(32, ceil_div(length * itemsize, ops.VECTOR_BYTES)), ceil_div(length, widened * 5 // 4))
    return _holding(length, vector, 1, _power_of_two(wanted))


def _holding(length: int, vector: int, blocks: int, threads: int) -> SoftmaxConfig:
    unit = max(vector, 4) if threads >= 32 else vector  # Coarse steps keep the kernels few.
    return SoftmaxConfig(blocks, threads, pycute.round_up(ceil_div(length, blocks * threads), unit))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _check(config: object, vector: int, most_blocks: int, peeled: bool) -> None:
    if not isinstance(config, SoftmaxConfig):
        raise TypeError(f"config must be an emit.SoftmaxConfig, not {config!r}")
    least = LEAST_THREADS if config.blocks > 1 or peeled else 1
    if config.blocks not in range(1, most_blocks + 1):
        raise ValueError(f"a row has 1 to {most_blocks} blocks on this GPU, not {config.blocks}")
    if config.threads not in range(least, MAX_THREADS + 1) or config.threads != _power_of_two(config.threads):
        raise ValueError(f"threads must be a power of two from {least} to {MAX_THREADS} here, not {config.threads}")
    if config.values not in range(vector, _MOST_VALUES + 1, vector):
        raise ValueError(f"values must be a multiple of {vector} up to {_MOST_VALUES} here, not {config.values}")


class _Rows:
    """A block's rows, cut into chunks that `chunk`, a thread-value layout, shares out.

    If the arrays are flat, with rows of `length` that start anywhere, the chunks cover only a row's whole vectors.
    The few elements before and after those go one to a thread, as an extra value of chunk 0.
    """

    def __init__(self, X: Tensor, length: Index | None, chunk: Layout) -> None:
        threads, vector = pycute.size(chunk[0]), pycute.size(chunk[1][0])
        self.chunk, self.flat = chunk, length is not None
        self.owners = Layout((threads, lang.block_threads() // threads))
        self.lane, row = pycute.idx2crd(lang.thread_idx.x, self.owners.shape)
        self.row = lang.block_idx.x // lang.cluster_blocks() * self.owners.shape[1] + row
        self.columns, self.exists = X.shape[0], True
        if length is not None:
            first, end = self.row * length, (self.row + 1) * length
            self.start = lang.let(pycute.round_up(first, vector))
            self.columns = lang.let(end // vector * vector - self.start, vector, int(bounds(length)[1]))
            before = self.lane < vector
            self.extra = lang.let(lang.where(before, first, self.start + self.columns - vector) + self.lane)
            self.has_extra = self.extra < lang.where(before, self.start, end)
        elif threads < lang.block_threads():
            self.exists = self.row < pycute.size(X.shape[1:])

    def index(self, turn: Index) -> Index:
        """The chunk that this block takes in a turn."""
        return turn * lang.cluster_blocks() + lang.cluster_rank()

    def load(self, X: Tensor, index: Index) -> list[Tensor]:
        """This thread's values of a chunk, in pieces."""
        return self._pieces(X, self._part(self._row(X), index), index)

    def keep(self, X: Tensor, turns: int) -> Callable[[Index], list[Tensor]]:
        """Bring all of this block's chunks into shared memory. Gives what loads a turn's pieces from there."""
        buffers = lang.shared(X.dtype, Layout((pycute.size(self.chunk), turns, self.owners.shape[1])), name="kept")
        mine = buffers[None, None, lang.thread_idx.x // self.owners.shape[0]]
        for turn in lang.loop(turns):
            index = self.index(turn)
            lang.copy_async(self._part(self._row(X), index), self._part(mine[None, turn], 0), where=self._mask(index))
        lang.cp_async_commit()
        lang.cp_async_wait(0)  # No barrier follows, since a thread reads only what it asked for.
        return lambda turn: self._pieces(X, self._part(mine[None, lang.let(turn, 0, turns - 1)], 0), self.index(turn))

    def _pieces(self, X: Tensor, part: Tensor, index: Index) -> list[Tensor]:
        extra = [X.view(Layout(1), self.extra).load(where=self._has_extra(index), fill=-math.inf)] if self.flat else []
        return [part.load(where=self._mask(index), fill=-math.inf), *extra]

    def store(self, pieces: list[Tensor], Y: Tensor, index: Index) -> None:
        lang.copy(pieces[0].astype(Y.dtype), self._part(self._row(Y), index), where=self._mask(index))
        if self.flat:
            lang.copy(pieces[1].astype(Y.dtype), Y.view(Layout(1), self.extra), where=self._has_extra(index))

    def _has_extra(self, index: Index) -> Condition:
        first: Condition = self.has_extra & (index == 0)
        return first

    def reduce(self, x: Tensor, op: str) -> Tensor:
        """Over the block's threads that share a row."""
        return lang.reduce(x, op, 0, over=self.owners)

    def _row(self, X: Tensor) -> Tensor:
        row: Tensor = X.view(Layout(self.columns), self.start) if self.flat else pycute.group(X, 1)[None, self.row]
        return row

    def _part(self, row: _Tensor, index: Index) -> _Tensor:
        part: _Tensor = pycute.composition(local_tile(row, pycute.size(self.chunk), index), self.chunk)[self.lane, None]
        return part

    def _mask(self, index: Index) -> Callable[[Index], Condition]:
        columns = self._part(make_identity_tensor(self.columns), index)
        return lambda i: pycute.elem_less(columns[i], self.columns) & self.exists


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == dtypes.float64 else x.astype(dtypes.float32)


def _exp(x: Tensor) -> Tensor:
    return lang.exp(x) if x.dtype == dtypes.float64 else lang.fast_exp2(x * math.log2(math.e))


def _peak(pieces: list[Tensor]) -> Tensor:
    return functools.reduce(lang.maximum, (_wide(lang.reduce(x, "max")) for x in pieces))


def _weights(pieces: list[Tensor], peak: Tensor) -> list[Tensor]:
    return [_exp(_wide(x) - peak) for x in pieces]


def _total(pieces: list[Tensor]) -> Tensor:
    return functools.reduce(operator.add, map(lang.reduce, pieces))


@kernel
def softmax_in_registers(X: Tensor, Y: Tensor, length: Index | None, *, chunk: Layout) -> None:
    """Y = softmax(X) along mode 0. Each block of a cluster holds one chunk."""
    rows = _Rows(X, length, chunk)
    lang.wait_for_earlier_grids()
    x = rows.load(X, rows.index(0))
    peak = rows.reduce(_peak(x), "max")
    if lang.cluster_blocks() > 1:  # This chunk may be all minus infinity though the row is not.
        peak = lang.maximum(peak, float(np.finfo(peak.dtype).min))
    weights = _weights(x, peak)
    with _normaliser(peak, rows.reduce(_total(weights), "sum")) as factor:
        rows.store([piece * factor for piece in weights], Y, rows.index(0))


@kernel
def softmax_in_two_passes(X: Tensor, Y: Tensor, length: Index | None, *, chunk: Layout, kept: int) -> None:
    """Y = softmax(X) along mode 0. The first pass finds each thread's maximum and sum.

    Unless `kept` is 0, all turns wait in that many buffers of shared memory, and both passes read them there.
    """
    rows, blocks = _Rows(X, length, chunk), lang.cluster_blocks()
    turns = ceil_div(rows.columns, blocks * pycute.size(chunk))
    wide = working_type(X.dtype)
    peak, total = lang.full(1, float(np.finfo(wide).min), wide), lang.full(1, 0, wide)
    lang.wait_for_earlier_grids()
    load = rows.keep(X, kept) if kept else lambda turn: rows.load(X, rows.index(turn))
    for turn in lang.loop(turns):
        x = load(turn)
        higher = lang.maximum(peak, _peak(x))
        total[:] = total * _exp(peak - higher) + _total(_weights(x, higher))
        peak[:] = higher
    highest = rows.reduce(peak, "max")
    with _normaliser(highest, rows.reduce(total * _exp(peak - highest), "sum")) as factor:
        for back in lang.loop(turns):  # from the end, which is likeliest to be still in L2
            turn = turns - 1 - back
            rows.store([piece * factor for piece in _weights(load(turn), highest)], Y, rows.index(turn))


@contextlib.contextmanager
def _normaliser(peak: Tensor, total: Tensor) -> Iterator[Tensor]:
    """What turns this block's weights into probabilities, given the peak and total of its own part of the row."""
    if (blocks := lang.cluster_blocks()) == 1:
        yield 1 / total
        return
    posted = lang.shared(peak.dtype, 2)
    with lang.when(lang.thread_idx.x == 0):
        posted[0], posted[1] = peak, total
    lang.cluster_sync()
    rank = lang.thread_idx.x % MAX_CLUSTER
    theirs = lang.cluster_load(posted, lang.minimum(rank, blocks - 1))
    highest = lang.warp_reduce(theirs[0], "max", lanes=MAX_CLUSTER)
    whole = lang.warp_reduce(lang.where(rank < blocks, theirs[1] * _exp(theirs[0] - highest), 0), lanes=MAX_CLUSTER)
    lang.cluster_arrive()
    yield _exp(peak - highest) / whole
    lang.cluster_wait()  # The others may still be reading this block's shared memory.
