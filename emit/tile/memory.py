"""Tiles from arrays, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, overload

import pycute
from emit import dtypes
from emit.lang import Index, Tensor, TraceError
from emit.lang.integers import as_integer
from emit.tile import graph, recording
from emit.tile.access import Access, Mode
from emit.tile.graph import Cell, Input, Operand
from emit.tile.shapes import Position, Shape, as_shape, broadcast_shape, long_sides
from emit.tile.tiles import Tile, Value, as_scalar, filled, operand_of, tile_of, unwrapped

Place: TypeAlias = Position | Tile
Coordinate: TypeAlias = Place | Sequence[Place]


@overload
def load(X: Tensor, shape: tuple[()], coord: Coordinate, fill: Value = 0) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def load(X: Tensor, shape: int | Sequence[int], coord: Coordinate, fill: Value = 0) -> Tile: ...
def load(X: Tensor, shape: int | Sequence[int], coord: Coordinate, fill: Value = 0) -> Tile | Tensor:
    """The tile of `X` that `local_tile(X, shape, coord)` names. What lies outside `X` reads as `fill`.

    `coord` counts tiles, and has one more entry for each further mode of `X`, which counts elements. An entry may also
    be a vector of integers, which lists the rows or columns to take.
    """
    shape = as_shape(shape)
    return _load(*_tiled(X, shape, coord), shape, fill)


def store(X: Tensor, coord: Coordinate, value: Value, combine: str | None = None) -> None:
    """Write a tile where `load` would read it, converted to `X`'s type. What lies outside `X` is skipped.

    With `combine`, "add", "max" or "min", each element is updated atomically instead.
    """
    tile = _storable(X, value)
    _store(*_tiled(X, tile.shape, coord), tile, tile.shape, combine)


def gather(X: Tensor, indices: Coordinate, fill: Value = 0) -> Tile | Tensor:
    """`X[indices]`, with an integer tile or an index for each mode, which broadcast together.

    An index outside `X`, a negative one too, reads as `fill`.
    """
    access, inputs, shape = _listed(X, indices, ())
    return _load(access, inputs, shape, fill)


def scatter(X: Tensor, indices: Coordinate, value: Value, combine: str | None = None) -> None:
    """`X[indices] = value`, skipping indices outside `X`. Only with `combine`, as in `store`, may an index repeat."""
    tile = _storable(X, value)
    access, inputs, shape = _listed(X, indices, tile.shape)
    _store(access, inputs, tile, shape, combine)


def _load(access: Access, inputs: list[Input], shape: Shape, fill: Value) -> Tile | Tensor:
    if fill is None or isinstance(fill, Tile):
        raise TraceError(f"fill is one value for all that lies outside the array, not {fill}; choose with emit.where")
    line, dtype, scalar = recording.here(), access.view.dtype, as_scalar(fill)
    filled((), scalar, dtype)  # which refuses a number that the type lacks
    out = Cell(long_sides(shape), dtype, line)
    recording.add(graph.Load(line, access, scalar, out=out, inputs=inputs))
    return unwrapped(tile_of(out, shape))


def _storable(X: Tensor, value: Value) -> Tile:
    _sizes(X)
    if isinstance(value, tuple):
        raise TraceError(f"a store takes the array, the place and then one tile, but its last argument is {value}")
    if not isinstance(value, Tile):
        scalar = as_scalar(value)
        return filled((), scalar.astype(X.dtype) if isinstance(scalar, Tensor) else scalar, X.dtype)
    return value if value.dtype == X.dtype else value.astype(X.dtype)


def _store(access: Access, inputs: list[Input], tile: Tile, shape: Shape, combine: str | None) -> None:
    if combine is not None:
        _check_atomic(access.view, combine)
    value = operand_of(tile, shape)
    if value != value.cell.whole or not value.full:  # A copy, whose axes are the store's own.
        line = recording.here()
        out = Cell(long_sides(shape), tile.dtype, line, value.cell.name)
        recording.add(graph.Map(line, "copy", out=out, inputs=[value]))
        value = out.whole
    recording.add(graph.Store(recording.here(), access, combine, inputs=[*inputs, value]))


def _check_atomic(X: Tensor, combine: str) -> None:
    if not isinstance(combine, str) or combine not in graph.ATOMICS:
        raise TraceError(f"combine is None or one of {', '.join(map(repr, graph.ATOMICS))}, not {combine!r}")
    # The instruction refuses the types that it lacks.
    recording.tried(graph.ATOMICS[combine], lambda: X.view(pycute.Layout(1), X.offset), lambda: 0, lambda: 0)


def _sizes(X: Tensor) -> list[Index]:
    recording.here()
    if isinstance(X, Tensor) and X.space == "registers" and X.numel == 1:
        raise TraceError("X[i] is a single element of an array; for a view, name every mode, as in X[i, :, :]")
    if not isinstance(X, Tensor) or X.space != "global":
        raise TraceError(f"tiles are loaded from an array that the kernel was given, and stored to one, not {X!r}")
    if X.dtype in dtypes.PACKED:
        raise TraceError(f"{X} lies two to a byte; load its bytes as uint8, and take them apart with >> and &")
    return [pycute.size(mode) for mode in getattr(X.layout, "layout", X.layout)]


def _places(X: Tensor, coord: Coordinate) -> list[Place]:
    places, rank = list(coord) if isinstance(coord, Sequence) else [coord], len(_sizes(X))
    if len(places) != rank:
        raise TraceError(
            f"{X.data.name} has {rank} modes here, so a place in it has {rank} entries, not {len(places)}; "
            f"pick from a mode with a view such as {X.data.name}[i, :, :]"
        )
    return places


def _index(place: Tile, shape: Shape) -> Operand:
    if place.dtype not in dtypes.INTEGERS:
        raise TraceError(f"indices are integers, unlike {place}")
    # An index has at most 63 bits. A larger one is outside the array, and so is the negative one that it wraps to.
    return operand_of(place.astype(dtypes.int64) if place.dtype == dtypes.uint64 else place, shape)


def _tiled(X: Tensor, shape: Shape, coord: Coordinate) -> tuple[Access, list[Input]]:
    sizes = _sizes(X)
    if len(shape) > len(sizes):
        raise TraceError(f"{X.data.name} has {len(sizes)} modes here, so it has no tile of shape {shape}")
    modes: list[Mode] = []
    inputs: list[Input] = []
    lengths = [*shape, *[1] * (len(sizes) - len(shape))]
    for m, (size, length, place) in enumerate(zip(sizes, lengths, _places(X, coord), strict=True)):
        if not isinstance(place, Tile):
            axis = len(long_sides(shape[:m])) if length > 1 else None
            modes.append(Mode(size, as_integer(place) * length, length, axis))
            continue
        if place.shape != (length,):
            raise TraceError(
                f"to list the tile's {length} places along mode {m}, give a vector that long, not {place}; for a place "
                "for each element, use tile.gather or tile.scatter"
            )
        modes.append(Mode(size, listed=len(inputs)))
        inputs.append(_index(place.reshape([length if m == a else 1 for a in range(len(shape))]), shape))
    return Access.of(X, modes), inputs


def _listed(X: Tensor, indices: Coordinate, least: Shape) -> tuple[Access, list[Input], Shape]:
    places = _places(X, indices)
    shape = broadcast_shape([least, *(place.shape for place in places if isinstance(place, Tile))])
    modes: list[Mode] = []
    inputs: list[Input] = []
    for size, place in zip(_sizes(X), places, strict=True):
        modes.append(Mode(size, listed=len(inputs)) if isinstance(place, Tile) else Mode(size, as_integer(place)))
        inputs += [_index(place, shape)] if isinstance(place, Tile) else []
    return Access.of(X, modes), inputs, shape
