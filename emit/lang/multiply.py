"""Matrix products of partitioned tensors: FMA, mma.sync and wgmma."""

from __future__ import annotations

import functools
import operator
from typing import cast

import numpy as np

import pycute
from emit import dtypes, ir
from emit.isa import wgmma
from emit.isa.instruction import Operand
from emit.isa.mma import for_atom
from emit.isa.mma import mma_forms as mma_forms
from emit.lang.addresses import is_vector, repeats, swizzle_span, unswizzled
from emit.lang.control import loop
from emit.lang.copying import copy
from emit.lang.integers import as_condition, as_pending, block_threads
from emit.lang.maths import bitcast
from emit.lang.pinning import pin_registers
from emit.lang.tensor import Tensor, fragment_like, registers, sized
from emit.lang.trace import TraceError, tracer
from pycute import Layout, MmaAtom, TiledMMA
from pycute.integers.expr import Int, Predicate, Var, evaluate, var
from pycute.integers.expr import where as choose
from pycute.typing import IntTupleLike


def mma_fragment(tiled_mma: TiledMMA, operand: str, shape: IntTupleLike, *, name: str = "") -> Tensor:
    """Registers for this thread's part of operand "A" (M, K), "B" (N, K) or "C" (M, N) of that shape."""
    kind = {"A": tiled_mma.atom.a_type, "B": tiled_mma.atom.b_type, "C": tiled_mma.atom.d_type}.get(operand)
    layout = tiled_mma.fragment_layout(operand, shape)
    return registers(dtypes.storage(kind), layout, name=name)


def accumulator_as_A(acc: Tensor, source: TiledMMA, target: TiledMMA | None = None) -> Tensor:
    """The accumulator of the TiledMMA `source`, seen as operand A of `target` (or of `source`). Nothing moves.

    Convert it to A's type first. It raises if the two would have different threads hold an element.
    """
    sizes = [pycute.size(mode) for mode in unswizzled(acc)]
    if acc.space != "registers" or len(sizes) != 3 or sizes[0] != pycute.size(source.atom.c_layout[1]):
        raise TraceError(f"{acc} is not an accumulator of {source.atom.name}")
    m, n = (sizes[1 + k] * source.atom.shape_mnk[k] * pycute.size(source.atom_layout[k]) for k in (0, 1))
    order = _accumulator_order(source, source if target is None else target, (m, n))
    if order is None:
        raise TraceError(
            f"the threads that hold a {m}x{n} accumulator of {source.atom.name} are not those that need it as A of "
            f"{(target or source).atom.name}; pass it through shared memory"
        )
    return pycute.composition(acc, order)


@functools.lru_cache(maxsize=64)
def _accumulator_order(source: TiledMMA, target: TiledMMA, shape: tuple[int, int]) -> pycute.LayoutBase | None:
    """For each index of a fragment of A, the index of the accumulator that holds the same element."""
    if source.thread_ids != target.thread_ids or any(map(operator.mod, shape, target.operand_shape("A"))):
        return None
    thread, tile = var("thread", 0, source.thread_ids[-1]), Layout(shape)
    held, needed = source.get_slice(thread).partition_C(tile), target.get_slice(thread).partition_A(tile)
    where = {offset: i for i, offset in enumerate(held.layout.offsets().tolist())}
    wanted = needed.layout.offsets().tolist()
    if np.any(evaluate(held.offset - needed.offset, {thread: np.array(source.thread_ids)})) or set(wanted) - set(where):
        return None
    return pycute.composition(Layout.from_offsets([where[x] for x in wanted]), target.fragment_layout("A", shape))


def mma(
    tiled_mma: TiledMMA | MmaAtom,
    acc: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    accumulate: Predicate | Tensor | bool = True,
    negate: bool = False,
) -> None:
    """`acc += a * b` for partitions shaped (V, M, N), (V, M, K) and (V, N, K); K may be left out.

    `tiled_mma` is a TiledMMA or an atom. For wgmma, `b` and perhaps `a` are partitions of shared memory, and the
    product only starts: see `wgmma_fence`. wgmma alone can also overwrite `acc`, where `accumulate` is false, and
    subtract the product, with `negate`.
    """
    atom = cast(MmaAtom, getattr(tiled_mma, "atom", tiled_mma))
    if atom.family == "tcgen05":
        raise TraceError(f"{atom.name} is run by one thread on whole tiles: give it to tcgen05_mma")
    if pycute.rank(acc) != 3 or pycute.rank(a) not in (2, 3) or pycute.rank(b) != pycute.rank(a):
        raise TraceError(f"mma takes (V, M, N), (V, M, K) and (V, N, K), not {acc}, {a} and {b}")
    acc, a, b = sized(acc), sized(a), sized(b)
    (_, m, n), (_, a_m, *a_k), (_, b_n, *b_k) = ([pycute.size(mode) for mode in unswizzled(x)] for x in (acc, a, b))
    if (m, n, a_k) != (a_m, b_n, b_k) or acc.space != "registers":
        raise TraceError(f"{a} times {b} does not fit the accumulator {acc}")
    if tiled_mma.threads > block_threads():
        raise TraceError(f"this MMA needs {tiled_mma.threads} threads, and the block has {block_threads()}")
    for x, kind in ((acc, atom.d_type), (a, atom.a_type), (b, atom.b_type)):
        # Tensor cores see bits, so an integer of the other sign passes, as it does in CuTe.
        wanted = dtypes.storage(kind)
        if x.dtype != wanted and not (
            x.dtype.kind in "iu" and wanted.kind in "iu" and x.dtype.itemsize == wanted.itemsize
        ):
            raise TraceError(f"{atom.name} takes {kind}, not {x}")
    if atom.family == "wgmma":
        accumulate = as_condition(accumulate) if isinstance(accumulate, Tensor) else accumulate
        # One wgmma in an unrolled loop compiles in half the time of several written out.
        for k in loop(a_k[0], unroll=True) if a_k and a_k[0] > 1 else (0,):
            if isinstance(k, Var):
                k.name = "k"
            a_step, b_step = (x[None, None, k] if a_k else x for x in (a, b))
            _wgmma(
                atom,
                acc,
                a_step,
                b_step,
                choose((k > 0) | accumulate, 1, 0),
                bool(negate) ^ atom.negate_a ^ atom.negate_b,
            )
        return
    steps = [(a[None, None, k], b[None, None, k]) for k in range(a_k[0])] if a_k else [(a, b)]
    if accumulate is not True or negate:
        raise TraceError(f"{atom.name} always adds; clear the accumulator with .fill(0), or negate an operand")
    instruction = for_atom(atom)
    d_operand, a_operand, b_operand = instruction.operands.values()
    held = _packed(acc, d_operand)
    for a_step, b_step in steps:
        repeat, i = repeats(m * n)
        left, right = _packed(a_step, a_operand), _packed(b_step, b_operand)
        places = held.ref((0, i % m, i // m)), left.ref((0, i % m)), right.ref((0, i // m))
        tracer().issue(instruction, *places, repeat=repeat)
    if held is not acc:
        copy(held if held.dtype == acc.dtype else bitcast(held, acc.dtype), acc)


def _is_packed(x: Tensor, operand: Operand) -> bool:
    if pycute.size(unswizzled(x)[0]) != operand.count:
        raise TraceError(f"the instruction takes {operand.count} values of each thread, unlike mode 0 of {x}")
    word = max(1, min(operand.count, 4 // x.dtype.itemsize))
    return x.space == "registers" and is_vector(x, Layout(x.numel), operand.count, align=word)


def _packed(x: Tensor, operand: Operand) -> Tensor:
    """The tensor in registers of the operand's type, with each instruction's values side by side."""
    if not _is_packed(x, operand):
        staged = fragment_like(x)
        copy(x, staged)
        x = staged
    return x if x.dtype == operand.dtype else bitcast(x, operand.dtype)


def _wgmma(atom: MmaAtom, acc: Tensor, a: Tensor, b: Tensor, accumulate: Int, negate: bool) -> None:
    spaces = ("registers" if atom.a_in_registers else "shared", "shared")
    if (a.space, b.space) != spaces:
        raise TraceError(f"{atom.name} takes A from {spaces[0]} and B from shared memory, not {a} and {b}")
    m, n = (pycute.size(mode) for mode in list(acc.layout)[1:])
    repeat, i = repeats(m * n)
    left, a_transposed = (a.ref((0, i % m)), False) if atom.a_in_registers else _describe(a[None, i % m], 64)
    right, b_transposed = _describe(b[None, i // m], atom.shape_mnk[1])
    flags = atom.a_in_registers, a_transposed, b_transposed, negate
    instruction = wgmma.wgmma(atom.shape_mnk[1], acc.dtype, a.dtype, b.dtype, *flags)
    state = tracer()
    for x, operand in zip((acc, a), instruction.operands.values(), strict=False):
        if x.space == "registers" and not _is_packed(x, operand):
            raise TraceError(f"wgmma works in place, so mode 0 of {x} must be contiguous; see emit.mma_fragment")
    if pin_registers not in state.finishers:
        state.finishers.append(pin_registers)
    state.issue(instruction, acc.ref((0, i % m, i // m)), left, right, accumulate, repeat=repeat)


def _describe(tile: Tensor, rows: int) -> tuple[ir.Matrix, bool]:
    """The descriptor of one instruction's operand, and whether it is contiguous along M or N."""
    bits = dtypes.bits(tile.dtype)
    if tile.numel * bits != 256 * rows:
        raise TraceError(f"wgmma cannot read {tile}: it takes {rows} rows of 32 bytes")
    try:
        operand = pycute.composition(unswizzled(tile), Layout((rows, 256 // bits)))
        if swizzle_span(tile):
            operand = pycute.composition(tile.layout.swizzle, operand)
        descriptor = pycute.smem_descriptor(operand, bits)
    except pycute.LayoutError as error:
        raise TraceError(
            f"wgmma cannot read {tile}; lay shared memory out as tile_to_shape(gmma_atom(...), shape). "
            f"{getattr(error, 'reason', error)}"
        ) from None
    start = tile.offset + getattr(tile.layout, "offset", 0)
    if not descriptor.can_start_at(start):
        raise TraceError(f"wgmma cannot read {tile}, which must start on 16 bytes, in the first row of its swizzle")
    return ir.Matrix(tile._place(start), descriptor.value), descriptor.major == "MN"


def wgmma_fence() -> None:
    """Call before the first wgmma, and after other code has touched its accumulator or its A registers."""
    tracer().issue(wgmma.wgmma_fence())


def wgmma_commit() -> None:
    """Close a group of wgmmas."""
    tracer().issue(wgmma.wgmma_commit())


def wgmma_wait(pending: int = 0) -> None:
    """Wait for all but the `pending` newest groups. Until then, leave their registers and shared memory alone."""
    tracer().issue(wgmma.wgmma_wait(as_pending(pending)))


def pin(fragment: Tensor) -> None:
    """Stop the C compiler from moving work on a fragment across this point. It costs no instruction."""
    if not isinstance(fragment, Tensor) or fragment.space != "registers":
        raise TraceError(f"only a fragment can be pinned, not {fragment!r}")
    tracer().issue(wgmma.pin_register(fragment.data.dtype, fragment.data.size), ir.Ref(fragment.data))
