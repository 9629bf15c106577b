"""Plain loads and stores in the shared memory of a cluster's other blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from emit.isa import memory
from emit.lang.addresses import Mask, contiguous_first, repeats, widest
from emit.lang.broadcasting import Operand
from emit.lang.copying import copy, in_order_of
from emit.lang.sync import as_rank
from emit.lang.tensor import Tensor, Value, fragment_like, sized
from emit.lang.trace import TraceError, tracer
from pycute.integers.expr import Int

# Updates a place under a mask, with a value for each operand, and leaves what it held in the first fragment.
_Update = Callable[[Tensor, Tensor, Sequence[Operand], Mask | None], None]
_Combine = Callable[[Tensor, Value], Tensor]


def cluster_load(src: Tensor, rank: Int | Tensor) -> Tensor:
    """What block `rank` of the cluster holds in its own copy of the shared tensor `src`."""
    src = _shared(src)
    held = in_order_of(src)
    _between_blocks(src, held, rank, store=False)
    fragment = fragment_like(src)
    copy(held, fragment)
    return fragment


def cluster_store(src: Tensor, dst: Tensor, rank: Int | Tensor) -> None:
    """Write a fragment to the shared tensor `dst` of block `rank`, which must have started and must not have ended."""
    dst = _shared(dst)
    held = in_order_of(dst)
    copy(src, held)
    _between_blocks(dst, held, rank, store=True)


def _shared(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.space != "shared":
        raise TraceError(f"expected a tensor in shared memory, not {tensor!r}")
    return sized(tensor)


def _between_blocks(tensor: Tensor, held: Tensor, rank: Int | Tensor, store: bool) -> None:
    rank, order = as_rank(rank), contiguous_first(tensor)
    width = widest(order, 16, tensor)
    repeat, i = repeats(tensor.numel // width)
    there, here = tensor.ref(order(width * i)), held.ref(order(width * i))
    if store:
        tracer().issue(memory.store_cluster(tensor.dtype, width), there, rank, here, repeat=repeat)
    else:
        tracer().issue(memory.load_cluster(tensor.dtype, width), here, there, rank, repeat=repeat)
