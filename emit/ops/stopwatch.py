"""Times plans for one call against each other, through the driver alone."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emit import driver
from emit.arrays import memory
from emit.arrays.array import Array
from emit.arrays.view import View
from emit.runtime import execution
from emit.runtime.call import Call
from emit.runtime.parameters import Frame
from emit.runtime.plan import Plan
from emit.target import VECTOR_BYTES

_MAX_SETS = 64
_MAX_REPEATS = 16  # of every set, in one graph
_GRAPH_MS = 1.0
_SAMPLE = 2**20 + 7  # elements of random data, repeated at a period that no pitch is likely to share
_NON_BLOCKING, _THREAD_LOCAL = 1, 1  # CUstream_flags, CUstreamCaptureMode


class _Copies(NamedTuple):
    """One allocation that holds an array once for each set."""

    start: int
    size: int
    pointers: list[int]


class Stopwatch(contextlib.ExitStack):
    """Holds copies of a call's arrays, enough sets to fill L2 three times. Use it in a `with`.

    A graph calls a plan on each set in turn. An argument that is both read and written is put back before each graph,
    which then uses each set only once, so that every call finds the caller's data.
    """

    def __init__(self, gpu: driver.Device, call: Call, plans: Sequence[Plan]) -> None:
        super().__init__()
        self._gpu, self._call, self._plans = gpu, call, plans
        self._graphs: dict[Plan, tuple[int, int]] = {}  # a graph, and the calls in it
        self._sets: dict[Plan, list[list[int]]] = {}
        self._resets: list[tuple[int, int, int]] = []  # to, from, and how many bytes

    def __enter__(self) -> Stopwatch:
        super().__enter__()
        try:
            self.enter_context(self._gpu)
            self._stream = int(driver.call("cuStreamCreate", _NON_BLOCKING))
            self.callback(driver.api().cuStreamDestroy, self._stream)
            self._allocate()
        except BaseException:
            self.close()
            raise
        return self

    def microseconds(self, plans: Sequence[Plan], rounds: int) -> list[float]:
        """The median time of a call of each plan. They take turns, so that a drifting clock favours none."""
        for plan in plans:
            if plan not in self._graphs:
                graph = self._capture(plan, 1)
                milliseconds = self._replay([graph, graph])[1]
                repeats = 1 if self._resets else max(1, min(_MAX_REPEATS, round(_GRAPH_MS / max(milliseconds, 1e-3))))
                graph = graph if repeats == 1 else self._capture(plan, repeats)
                self._graphs[plan] = graph, repeats * len(self._sets[plan])
        order = [plans[(turn + i) % len(plans)] for turn in range(rounds + 1) for i in range(len(plans))]
        elapsed = self._replay([self._graphs[plan][0] for plan in order])
        times = defaultdict(list)
        for plan, milliseconds in list(zip(order, elapsed, strict=True))[len(plans) :]:
            times[plan].append(1000 * milliseconds / self._graphs[plan][1])
        return [statistics.median(times[plan]) for plan in plans]

    def _allocate(self) -> None:
        first = self._plans[0]
        views = [view for view in (*first.inputs, *first.outputs) if view and view.size]
        nbytes = sum(hi - lo for lo, hi in map(memory.extent, views))
        count = max(1, min(_MAX_SETS, math.ceil(3 * self._gpu.attribute("L2_CACHE_SIZE") / max(nbytes, 1))))
        count = 1 if first.pointed_at & first.written else count
        execution.wait_for_producers(list(self._call.present.values()), self._stream)
        changed = frozenset().union(*(plan.written & plan.read for plan in self._plans))

        inputs = []
        for view, given in zip(first.inputs, self._call.arrays, strict=True):
            if view and view.slot in first.pointed_at:
                inputs.append([self._in_place(view, given, view.slot in first.written)] * count)
                continue
            copies = self._copies(view, count)
            inputs.append(copies.pointers)
            if view and view.size:
                self._fill(copies, view, given)
                if view.slot in changed:
                    self._resets.append((copies.start, self._memory(copies.size), copies.size))
                    self._copy(self._resets[-1][1], copies.start, copies.size)
        outputs = {view: self._copies(view, count).pointers for view in {v for p in self._plans for v in p.outputs}}
        scratch = [self._memory(max(1, *(plan.scratch_bytes for plan in self._plans)))] * count
        for plan in self._plans:
            columns = [*inputs, *(outputs[view] for view in plan.outputs), scratch]
            self._sets[plan] = [list(row) for row in zip(*columns, strict=True)]
        driver.synchronize(self._stream)

    def _in_place(self, view: View, given: Array | None, written: bool) -> int:
        """Pointers in a table lead to the array itself, so that is used, and afterwards put back as it was."""
        if given is None or given.device is None:
            name = self._plans[0].names[view.slot]
            raise ValueError(f"a kernel follows pointers into {name}, so it can be timed only on a device array")
        if written:
            lo, hi = memory.extent(view)
            self._resets.append((given.pointer + lo, self._memory(hi - lo), hi - lo))
            self._copy(self._resets[-1][1], given.pointer + lo, hi - lo)
            self.callback(driver.synchronize, self._stream)
            self.callback(self._copy, *self._resets[-1])
        return given.pointer

    def _memory(self, size: int) -> int:
        address = self._gpu.allocate(size, self._stream)
        self.callback(self._gpu.free, address, self._stream)
        return address

    def _copy(self, to: int, source: int, size: int) -> None:
        driver.call("cuMemcpyDtoDAsync", to, source, size, self._stream)

    def _copies(self, view: View | None, count: int) -> _Copies:
        """Room for `count` such arrays, each aligned as the view is."""
        if view is None or not view.size:
            return _Copies(0, 0, [0] * count)
        lo, hi = memory.extent(view)
        first = -lo + lo % 256 + view.align % VECTOR_BYTES
        pitch = first + hi + -(first + hi) % 256
        start = self._memory(count * pitch)
        return _Copies(start, count * pitch, [start + i * pitch + first for i in range(count)])

    def _fill(self, copies: _Copies, view: View, given: Array | None) -> None:
        lo, hi = memory.extent(view)
        if given is None:
            sample = _sample(view, min(_SAMPLE, copies.size // view.real.itemsize))
            driver.upload(copies.start, sample.ctypes.data, filled := sample.nbytes, self._stream)
            driver.synchronize(self._stream)
        else:
            filled = copies.size // len(copies.pointers)
            if given.device is None:
                driver.upload(copies.pointers[0] + lo, given.pointer + lo, hi - lo, self._stream)
            else:
                self._copy(copies.pointers[0] + lo, given.pointer + lo, hi - lo)
        while filled < copies.size:
            self._copy(copies.start + filled, copies.start, min(filled, copies.size - filled))
            filled *= 2

    def _capture(self, plan: Plan, repeats: int) -> int:
        frame, api = Frame(plan, self._gpu), driver.api()
        driver.call("cuStreamBeginCapture", self._stream, api.CUstreamCaptureMode(_THREAD_LOCAL))
        try:
            for pointers in self._sets[plan] * repeats:
                frame.launch(pointers, self._call.scalars, self._stream)
        finally:
            graph = driver.call("cuStreamEndCapture", self._stream)
            self.callback(api.cuGraphDestroy, graph)
        runnable = int(driver.call("cuGraphInstantiate", graph, 0))
        self.callback(api.cuGraphExecDestroy, runnable)
        return runnable

    def _replay(self, graphs: list[int]) -> list[float]:
        """The milliseconds of each graph. They are all queued first, so that the GPU does not wait for the host."""
        with contextlib.ExitStack() as cleanup:

            def mark() -> int:
                event = int(driver.call("cuEventCreate", 0))
                cleanup.callback(driver.api().cuEventDestroy, event)
                driver.call("cuEventRecord", event, self._stream)
                return event

            spans = []
            for graph in graphs:
                for reset in self._resets:
                    self._copy(*reset)
                start = mark()
                driver.call("cuGraphLaunch", graph, self._stream)
                spans.append((start, mark()))
            driver.synchronize(self._stream)
            return [driver.call("cuEventElapsedTime", *span) for span in spans]


def _sample(view: View, count: int) -> memory.NDArray:
    """Data for a view that stands for an array.

    Numbers are random, since zeros draw less power and so run faster. Wide integers may be indices, and are zeros.
    """
    real = view.real.dtype
    values = np.random.default_rng(view.slot).standard_normal(count)
    if real.kind in "iub":
        return ((50 * values).astype(np.int32) * (real.itemsize == 1)).astype(real)
    return values.astype(real)
