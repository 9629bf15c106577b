"""Global tensors as TMA sees them, and their tiles, which remember the slices that they must stay within."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple, Self

import numpy as np

import pycute
from emit import dtypes, ir
from emit.dtypes import DType
from emit.lang.addresses import leaves
from emit.lang.control import when
from emit.lang.integers import let, thread_rank
from emit.lang.tensor import Cut, Edge, Tensor, full_length
from emit.lang.trace import TraceError, tracer
from pycute import ComposedLayout, Layout, LayoutError, Swizzle
from pycute.analysis.boxes import MAX_RANK
from pycute.basis import E, ScaledBasis
from pycute.int_tuple import wrap
from pycute.integers.expr import Int, bounds, divisor_of, maximum, provable, variables
from pycute.tensor import Span, Window
from pycute.typing import Coord, IntTuple

_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # of an im2col map's corners and offsets, by the dimensions of an image


class Windows(NamedTuple):
    """A convolution's geometry. Each tuple has the image's innermost dimension first."""

    described: ir.Im2col
    taps: tuple[int, ...]
    dilation: tuple[int, ...]
    outputs: tuple[Int, ...]
    located: tuple[Int, tuple[Int, ...]] | None = None  # a pixel whose corner has been worked out

    def corner(self, pixel: Int) -> tuple[Int, ...]:
        """Where a pixel's window begins along each dimension, and its image."""
        if self.located and provable(pixel == self.located[0]):
            return self.located[1]
        corner = []
        for outputs, low, step in zip(self.outputs, self.described.lower, self.described.steps, strict=True):
            corner.append(low + pixel % outputs * step)
            pixel = pixel // outputs
        return *corner, pixel


@dataclass(eq=False)
class Source:
    """The storage of a TMA tensor: a global tensor, each of whose leaves is a dimension, and the maps made of it."""

    tensor: Tensor
    layout: Layout  # flat
    tf32: bool
    prefetches: list[ir.Statement]
    windows: Windows | None = None
    maps: dict[object, ir.TensorMap] = field(default_factory=dict)

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype


class _Limit(NamedTuple):
    """A slice that tiles must stay within: a leaf of an edge's shape, which runs along a dimension of the source."""

    edge: Edge
    leaf: int
    dimension: int
    reach: Int  # A tile that stays below this needs no clipping, other than at the ends of what was sliced.


class TmaTensor(pycute.Tensor):
    """A global tensor as TMA sees it, or a tile of one. Its elements are reached only by `tma_load` and `tma_store`."""

    data: Source
    _limits: tuple[_Limit, ...] = ()

    def view(self, layout: Layout | ComposedLayout, offset: IntTuple) -> Self:
        if self._limits:
            raise TraceError(f"a view would forget where the slice {self} ends; cut it with the algebra instead")
        return super().view(layout, offset)

    def located(self) -> Self:
        """The same tile, with its place worked out here and now.

        The compiler does not move divisions out of a loop, so this keeps them from tiles that are moved on from it.
        """
        corner, source = tuple(map(let, self.offset)), self.data
        if source.windows:
            known = corner[0], tuple(map(let, source.windows.corner(corner[0])))
            source = replace(source, windows=source.windows._replace(located=known))
        result = type(self)(source, self.layout, corner)
        result._limits = self._limits
        return result

    def _cut(self, cut: Cut) -> Self:
        """The result of a cut, which is noted for each limit, so that a tile can be placed within it."""
        plain = cut(pycute.Tensor(None, self.layout, self.offset))
        result = type(self)(self.data, plain.layout, plain.offset)
        result._limits = tuple(limit._replace(edge=limit.edge.then(cut)) for limit in self._limits)
        return result

    def _with_layout(self, change: Callable[[Layout], Layout]) -> Self:
        return self._cut(lambda x: x._with_layout(change))

    def _through(self, swizzled: ComposedLayout | Swizzle) -> Self:
        return self._cut(lambda x: x._through(swizzled))

    def _sliced(self, coord: Coord) -> Self:
        return self._cut(lambda x: x._sliced(coord))

    def _moved(self, coord: Coord) -> Self:
        return self._cut(lambda x: x._moved(coord))

    def _windowed(self, window: Window) -> Self:
        try:
            view = self._cut(lambda x: x._windowed(window))
        except LayoutError as error:
            raise TraceError(str(error)) from None
        ends = _ends(self, window)
        for leaf, span in enumerate(_spans(window, view.shape)):
            if span is None:
                continue
            if span.step != 1:
                raise TraceError(f"TMA moves neighbouring elements, so a slice of {self} cannot step by {span.step}")
            stride, end = leaves(view)[leaf][1], next(ends)
            if isinstance(stride, ScaledBasis) and provable(stride.scale == 1):
                (dimension,) = stride.path
                room = self.data.layout.shape[dimension] - self.offset[dimension]
                if self.data.windows or not provable(end == room):
                    reach = span.size
                else:  # The tensor's own end clips too, so a slice that runs to it, or is cut short by it, is served.
                    reach = 2**62 if provable(span.size == maximum(room - span.start, 0)) else full_length(span.size)
                view._limits += (_Limit(Edge(view.shape), leaf, dimension, reach),)
        return view

    def _load(self, address: IntTuple) -> Tensor:
        raise TraceError(f"{self} has no elements to read; give a tile of it to tma_load, or index the tensor itself")

    def _store(self, address: IntTuple, value: object) -> None:
        self._assign(value)

    def _assign(self, value: object) -> None:
        raise TraceError(f"{self} cannot be assigned to; give a tile of it to tma_store")

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.data.tensor.data.name or 'tensor'} for TMA: {self.layout}>"


def _spans(window: Window, shape: IntTuple) -> Iterator[Span | None]:
    """For each leaf of a sliced shape, the slice that made it."""
    if window is None or isinstance(window, Span):
        yield from [window] * len(pycute.flatten((shape,)))
    else:
        for part, mode in zip(window, wrap(shape), strict=True):
            yield from _spans(part, mode)


def _ends(tensor: TmaTensor, window: Window) -> Iterator[Int]:
    """The size of each mode that a window slices."""

    def walk(window: Window, shape: IntTuple) -> Iterator[Int]:
        if isinstance(window, Span):
            yield pycute.size(shape)
        elif window is not None:
            for part, mode in zip(window, wrap(shape), strict=True):
                yield from walk(part, mode)

    return walk(window, tensor.shape)


def tma_tensor(tensor: Tensor, *, tf32: bool = False) -> TmaTensor:
    """A global tensor as TMA sees it. Tile it as you would the tensor, and give tiles to `tma_load` and `tma_store`.

    Tiles may overhang: loads fill with zeros and stores are clipped. So they are at the end of a slice, whose limits
    may be run-time values, along one mode that is not the contiguous one. `tf32` rounds float32 while loading.
    """
    return _over(_source(tensor, tf32), tensor.shape)


def tma_im2col(
    images: Tensor,
    taps: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    tf32: bool = False,
) -> TmaTensor:
    """What a convolution's filter meets, as a TMA tensor of (output pixel, channel, tap) that can only be loaded.

    `images` is (image, width, channel), with a height and then a depth before the width if there are such, and its
    channels are contiguous. The other arguments are constants, one for all those dimensions or one for each, and a
    padding may be a pair, (before, after). Pixels and taps count with the width fastest. Padding reads as zeros.
    """
    source = _source(images, tf32)
    rank = len(source.layout) - 2
    if rank not in _CORNER_BITS or pycute.depth(images.layout) > 1 or not provable(source.layout.stride[-1] == 1):
        raise TraceError(f"images have 3 to 5 flat modes, the last their contiguous channels, unlike {images}")
    sizes, steps, gaps = (
        _each(name, given, rank, 1) for name, given in (("taps", taps), ("stride", stride), ("dilation", dilation))
    )
    pads = list(padding) if isinstance(padding, Sequence) else [padding] * rank
    before, after = (_each("padding", [p[i] if isinstance(p, Sequence) else p for p in pads], rank, 0) for i in (0, -1))
    spreads = [(size - 1) * gap for size, gap in zip(sizes, gaps, strict=True)]
    lower, upper = tuple(-pad for pad in before), tuple(pad - n for pad, n in zip(after, spreads, strict=True))
    half = 2 ** (_CORNER_BITS[rank] - 1)
    if max(steps) > 8 or max(spreads) >= 2 * half or not all(-half <= corner < half for corner in lower + upper):
        raise TraceError(
            f"on {rank}-dimensional images, TMA takes strides up to 8, padding up to {half}, and filters that span at "
            f"most {half} more than their padding; not taps {taps}, stride {stride}, padding {padding} and dilation "
            f"{dilation}"
        )
    count, *extents, channels = source.layout.shape
    outputs = tuple(
        maximum((extent + high - low - 1) // step + 1, 1)
        for extent, low, high, step in zip(extents[::-1], lower, upper, steps, strict=True)
    )
    source.windows = Windows(ir.Im2col(lower, upper, steps), sizes, gaps, outputs)
    return _over(source, (count * prod(outputs), channels, prod(sizes)))


def _each(name: str, given: int | Sequence[int], rank: int, least: int) -> tuple[int, ...]:
    """A value for each dimension of an image, the innermost first."""
    values = tuple(given) if isinstance(given, Sequence) else (given,) * rank
    if len(values) != rank or not all(isinstance(value, int | np.integer) and value >= least for value in values):
        raise TraceError(f"{name} is a constant from {least} up, or one for each of {rank} dimensions, not {given!r}")
    return tuple(map(int, values[::-1]))


def _over(source: Source, shape: IntTuple) -> TmaTensor:
    count = len(pycute.flatten((shape,)))
    return TmaTensor(source, Layout(shape, pycute.unflatten([E(m) for m in range(count)], shape)), (0,) * count)


def _source(tensor: Tensor, tf32: bool) -> Source:
    if not isinstance(tensor, Tensor) or tensor.space != "global" or not isinstance(tensor.layout, Layout):
        raise TraceError(f"TMA needs an unswizzled tensor in global memory, not {tensor!r}")
    start, state, modes = tensor.ref(), tracer(), leaves(tensor)
    if tf32 and tensor.dtype != dtypes.float32:
        raise TraceError(f"tf32 rounds float32, not {tensor}")
    if len(modes) > MAX_RANK:
        raise TraceError(f"TMA takes at most {MAX_RANK} modes, nested ones included, not {tensor.layout}")
    units = [m for m, (_, stride) in enumerate(modes) if isinstance(stride, int) and stride == 1]
    if not units:
        raise TraceError(f"TMA needs a mode of stride 1, which {tensor} lacks")
    inner = min(units, key=lambda m: provable(modes[m][0] == 1))
    # The stride of a mode of size 1 is never used, so it need not obey the rules.
    strides = [0 if m != inner and provable(size == 1) else stride for m, (size, stride) in enumerate(modes)]
    steps = [start.offset, *(stride for m, stride in enumerate(strides) if m != inner)]
    if tensor.data.align % 16 or any(divisor_of(step) * tensor.dtype.itemsize % 16 for step in steps):
        raise TraceError(f"TMA needs the address and strides of {tensor} to be multiples of 16 bytes")
    if any(bounds(stride)[0] < 0 for stride in strides):
        raise TraceError(f"TMA cannot step backwards, as {tensor} does")
    sizes, parameters = tuple(size for size, _ in modes), state.inputs.keys() - state.builtins.values()
    if any(unknown not in parameters for x in (*steps, *sizes) for unknown in variables(x)):
        raise TraceError("the host encodes TMA's tensor, so pass it whole to tma_tensor, and slice or tile the result")
    if tensor.data not in parameters:
        raise TraceError(f"the host encodes TMA's tensor, so it must be an argument of the kernel, unlike {tensor}")
    with when(thread_rank() == 0):
        prefetches = state.blocks[-1]
    return Source(tensor, Layout(sizes, tuple(strides)), tf32, prefetches)
