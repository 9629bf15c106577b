"""The end of a GEMM whose K was split: add the partial sums in order, and apply the epilogue."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

import pycute
from emit import lang
from emit.dtypes import DType
from emit.lang import Tensor
from emit.ops import Builder, View, kernel
from emit.parts.epilogue import Epilogue, Partition
from pycute import Layout, ceil_div, copy_atom, idx2crd, local_tile, make_identity_tensor, make_tiled_copy, round_up

_Tensor = TypeVar("_Tensor", bound=pycute.Tensor)
_Result = TypeVar("_Result", View, tuple[View, ...])
_COPY = make_tiled_copy(copy_atom("UniversalCopy<uint32_t>", 32), Layout((4, 32), (32, 1)), Layout((1, 4)))


class _OfPlanes(Protocol):
    def store(self, sums: Sequence[Tensor], D: Sequence[Tensor], partition: Partition) -> None: ...


@kernel
def sum_splits(
    partials: tuple[Tensor, ...], D: tuple[Tensor, ...], epilogue: Epilogue | _OfPlanes, *, dtype: DType
) -> None:
    """D[m, n, l] = epilogue(sum over s of partials[m, n, s, l]), in each plane. With no partials, the sums are zero."""
    shape = partials[0][None, None, 0, None].shape if partials else D[0].shape
    tiles = (*(ceil_div(D[0].shape[mode], _COPY.tile_shape[mode]) for mode in (0, 1)), D[0].shape[2])
    n, m, batch = idx2crd(lang.block_idx.x, (tiles[1], tiles[0], tiles[2]))

    def partition(tensor: _Tensor) -> _Tensor:
        tile = local_tile(tensor[None, None, batch], _COPY.tile_shape, (m, n))
        part: _Tensor = _COPY.get_slice(lang.thread_idx.x).partition_D(tile)
        return part

    inside = lang.inside(partition(make_identity_tensor(D[0].shape)), shape)
    planes = [lang.full(partition(plane).shape, 0, dtype) for plane in D]
    lang.release_later_grids()
    lang.wait_for_earlier_grids()
    for sums, splits in zip(planes, partials, strict=False):
        for split in lang.loop(splits.shape[2], unroll=8):
            part = lang.fragment_like(sums)
            lang.copy(partition(splits[None, None, split, None]), part, where=inside)
            sums += part
    if isinstance(epilogue, Epilogue):
        epilogue.store(planes[0], D[0], partition)
    else:
        epilogue.store(planes, D, partition)


@contextlib.contextmanager
def split_sums(
    builder: Builder, d: _Result, epilogue: Epilogue | _OfPlanes, splits: int, dtype: DType
) -> Iterator[_Result]:
    """Scratch for the partial sums of `d`, which is (M, N) or (M, N, batches), for the launches inside `with` to fill.

    Its third mode counts each batch's splits, and then the batches. A launch follows that adds them up in order, so
    that results repeat bit for bit, and applies the epilogue. With no splits, the sums are zero.

    A complex result is a tuple of its planes, each (M, N, batches). The scratch is then a tuple too, and the epilogue
    is anything whose `store` takes all the planes of the sums and of the result.
    """
    planes: tuple[View, ...] = (d,) if isinstance(d, View) else d
    if isinstance(epilogue, Epilogue) != isinstance(d, View):
        raise TypeError("an Epilogue goes with one view, and a tuple of planes with an epilogue that stores them all")
    if isinstance(d, View) and isinstance(epilogue, Epilogue) and d.ndim == 2:
        planes, epilogue = (d[..., None],), epilogue.map(lambda x: x[..., None])
    if any(plane.ndim != 3 or plane.shape != planes[0].shape for plane in planes):
        shapes = " and ".join(str(plane.shape) for plane in planes)
        wanted = "d must be (M, N) or" if isinstance(d, View) else "the planes must have one shape,"
        raise ValueError(f"{wanted} (M, N, batches), not {shapes}")
    m, n, batches = planes[0].shape
    partials = [builder.scratch((batches, splits, m, round_up(n, 4)), dtype) for _ in planes]
    to_fill = tuple(x.reshape(batches * splits, m, x.shape[3]).permute(1, 2, 0) for x in partials)
    yield to_fill[0] if isinstance(d, View) else to_fill
    blocks = ceil_div(m, _COPY.tile_shape[0]) * ceil_div(n, _COPY.tile_shape[1]) * batches
    given = tuple(x.permute(2, 3, 1, 0) for x in partials if splits)
    builder.launch(sum_splits, given, planes, epilogue, grid=blocks, block=_COPY.threads, dtype=partials[0].dtype)
