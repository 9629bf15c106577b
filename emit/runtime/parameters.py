"""A plan's launches, laid out for the driver ahead of time, so that a call rewrites only what has changed."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np

from emit import driver, ir
from emit.arrays.view import Number, Scalar, View, reach
from emit.compiler import nvrtc
from emit.cuda.launcher import map_swizzle, map_type
from emit.errors import DriverError
from emit.runtime.launch import Launch
from emit.runtime.plan import Plan
from pycute.integers.expr import evaluate

_MAP_BYTES = 128
_MOST_SPREAD = 3  # blocks for each SM. More even out by themselves.
_STRUCT_CODES = {"float32": "f", "float64": "d", "int32": "i", "uint32": "I", "int64": "q", "uint64": "Q"}
_PROGRAMMATIC_STREAM_SERIALIZATION = driver.LaunchAttribute(6, (1,))


class Frame:
    """The parameters of one call in flight. A frame is taken from `plan.frames`, so no two threads ever share one.

    `pointers` has an address for each argument and output, and last that of the scratch, if there is any.
    """

    def __init__(self, plan: Plan, device: driver.Device) -> None:
        self._device = device
        self._launch_kernel = driver.entry_point("cuLaunchKernelEx")
        self._get_context = driver.entry_point("cuCtxGetCurrent")
        self._context, self._current = device.context, ctypes.c_void_p()
        self._current_reference = ctypes.byref(self._current)
        self._pointers: list[int] | None = None
        self._stream = 0
        self._cells: list[tuple[ctypes.c_uint64, int, int]] = []  # a parameter, its pointer's index, a byte offset
        self._maps: list[tuple[_TensorMap, int, int]] = []  # those that the driver has to encode
        self._scalars: list[tuple[Callable[..., None], ctypes.c_uint64, int, Scalar]] = []
        self._storage: list[object] = []
        self._configs: list[driver.LaunchConfig] = []
        self._calls: list[tuple[object, ...]] = []
        self._names = [kernel.name for kernel in plan.kernels]
        self._zeroed = sum(scratch.size for scratch in plan.scratch.values() if scratch.zero)

        pending = list({kernel.specialisation for kernel in plan.kernels})
        if len(pending) > 1 and any(device.target not in each.binaries for each in pending):
            with ThreadPoolExecutor(len(pending)) as pool:  # NVRTC releases the GIL.
                list(pool.map(lambda each: each.binary(device.target), pending))
        with device:
            for kernel in plan.kernels:
                self._add(plan, kernel)

    def launch(self, pointers: list[int], scalars: Sequence[Number], stream: int) -> None:
        self._get_context(self._current_reference)
        if self._current.value != self._context:
            with self._device:
                return self.launch(pointers, scalars, stream)
        if pointers != self._pointers:
            self._pointers = None  # until every one is in place
            for cell, index, offset in self._cells:
                cell.value = pointers[index] + offset
            if self._maps:
                self._encode(pointers)
            self._pointers = pointers
        for pack, cell, slot, scalar in self._scalars:
            try:
                pack(cell, 0, scalars[slot])
            except (struct.error, OverflowError, TypeError):
                _store(cell, scalar.convert(scalars[slot]))
        if stream != self._stream:
            for config in self._configs:
                config.stream = stream
            self._stream = stream
        if self._zeroed:
            driver.call("cuMemsetD32Async", pointers[-1], 0, self._zeroed // 4, stream)
        for call in self._calls:
            if status := self._launch_kernel(*call):
                raise driver.failure(f"launching {self._names[self._calls.index(call)]}", status)

    def _encode(self, pointers: list[int]) -> None:
        """A map that is seen to start with its address becomes a plain cell from then on.

        Storing a new address there is what `tensormap.replace` does on the device, and it is a microsecond quicker
        than asking the driver.
        """
        for entry in list(self._maps):
            tensor_map, index, offset = entry
            tensor_map.encode(pointers[index] + offset)
            first = ctypes.c_uint64.from_address(tensor_map.address)
            if first.value == pointers[index] + offset:
                self._cells.append((first, index, offset))
                self._maps.remove(entry)

    def _add(self, plan: Plan, kernel: Launch) -> None:
        program, target = kernel.program, self._device.target
        binary, shared_bytes = kernel.specialisation.binary(target), _shared_bytes(kernel, self._device)
        function = self._device.function(nvrtc.image(binary, target), program.name, shared_bytes)
        table = (ctypes.c_void_p * len(program.parameters))(*(self._place(plan, kernel, p) for p in program.parameters))
        config = driver.LaunchConfig(kernel.grid, program.block, shared_bytes)
        if program.dependent and program.target.sm >= 90:
            config.attributes, config.attribute_count = ctypes.pointer(_PROGRAMMATIC_STREAM_SERIALIZATION), 1
        self._configs.append(config)
        self._calls.append((ctypes.byref(config), ctypes.c_void_p.from_param(function), ctypes.byref(table), None))

    def _place(self, plan: Plan, kernel: Launch, parameter: ir.Parameter) -> int:
        """Where the driver will find this parameter. It is little-endian, so narrow ones may sit in a wide cell."""
        if isinstance(parameter, ir.TensorMap):
            tensor_map = _TensorMap(parameter, kernel, self._device)
            offset = evaluate(parameter.start.offset, kernel.integers) * parameter.start.dtype.itemsize
            self._maps.append((tensor_map, *_locate(plan, kernel.views[parameter.start.buffer], offset)))
            self._storage.append(tensor_map)
            return tensor_map.address
        cell, value = ctypes.c_uint64(), kernel.values[parameter]
        self._storage.append(cell)
        if isinstance(value, int):
            cell.value = value
        elif isinstance(value, View):
            self._cells.append((cell, *_locate(plan, value)))
        elif isinstance(value, Scalar):
            code = _STRUCT_CODES.get(value.dtype.name)
            self._scalars.append(
                (struct.Struct(f"<{code}").pack_into if code else _unpackable, cell, value.slot, value)
            )
        else:
            _store(cell, value)
        return ctypes.addressof(cell)


def _shared_bytes(kernel: Launch, device: driver.Device) -> int:
    """What the kernel needs, or for one that is spread, just too much for an SM to hold a block beyond its share."""
    share, needed = -(-prod(kernel.grid) // device.sms), kernel.program.shared_bytes
    if not kernel.program.spread or share > _MOST_SPREAD:
        return needed
    return max(needed, device.shared_bytes // (share + 1))  # Each block costs 1 KiB more, and an SM has 1 KiB more.


class _TensorMap:
    """The driver's encoding of a tensor map."""

    def __init__(self, described: ir.TensorMap, kernel: Launch, device: driver.Device) -> None:
        self._described, self._device = described, device
        self._shape, self._strides = (
            [int(evaluate(x, kernel.integers)) for x in part] for part in (described.shape, described.strides)
        )
        self._storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.address = -(-ctypes.addressof(self._storage) // _MAP_BYTES) * _MAP_BYTES

    def encode(self, address: int) -> None:
        api, described = driver.api(), self._described
        dtype = described.start.dtype
        pitches = [stride * dtype.itemsize for stride in self._strides[1:]]
        facts = (
            f"tensor map {described.name} ({dtype} at {address:#x}, shape {self._shape}, pitches {pitches} bytes,"
            f" box {described.box}, swizzle {described.swizzle})"
        )
        if min(self._shape) < 1 or any(x < 0 or x % 16 for x in (address, *pitches)):
            raise ValueError(
                f"TMA needs a non-empty array whose address and pitches are multiples of 16 bytes: {facts}"
            )
        # Bytes that L2 fetches around each request. The wider helps streaming, but costs 15% on rows that straddle it.
        promotion = 128 if any(pitch % 256 for pitch in pitches[:1]) else 256
        if windows := described.im2col:
            steps = [api.cuuint32_t(step) for step in (1, *windows.steps, 1)]
            box: list[object] = [list(windows.lower), list(windows.upper), *described.box, steps]
        else:
            box = [[api.cuuint32_t(size) for size in described.box], [api.cuuint32_t(1) for _ in described.box]]
        try:
            encoded = driver.call(
                "cuTensorMapEncodeIm2col" if windows else "cuTensorMapEncodeTiled",
                getattr(api.CUtensorMapDataType, map_type(described)),
                len(self._shape),
                address,
                [api.cuuint64_t(size) for size in self._shape],
                [api.cuuint64_t(pitch) for pitch in pitches or [16]],  # The driver refuses a null list even at rank 1.
                *box,
                api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(api.CUtensorMapSwizzle, map_swizzle(described)),
                getattr(api.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}B"),
                api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        except DriverError as error:
            raise driver.failure(f"encoding {facts}", error.code or 0) from None
        ctypes.memmove(self.address, encoded.getPtr(), _MAP_BYTES)
        # Drivers up to 13.1 set bit 85 on small tensors too, and Blackwell may then fault. CUTLASS also clears it.
        span = (1 + reach(self._shape, self._strides)[1]) * dtype.itemsize
        if self._device.target.sm >= 100 and span < 128 * 1024 and driver.call("cuDriverGetVersion") <= 13010:
            ctypes.c_uint64.from_address(self.address + 8).value &= ~(1 << 21)


def _locate(plan: Plan, view: View, offset: int = 0) -> tuple[int, int]:
    """Which pointer a place is counted from, and in how many bytes. `offset` is in bytes too."""
    start = view.offset * view.itemsize + offset
    return (view.slot, start) if view.slot >= 0 else (-1, plan.scratch_starts[view.slot] + start)


def _store(cell: ctypes.c_uint64, value: np.generic) -> None:
    cell.value = int.from_bytes(value.tobytes(), "little")


def _unpackable(*args: object) -> None:
    raise TypeError("struct has no code for this type")
