"""Other libraries' arrays: where each one is, and how to make another like it. None of those libraries is imported."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any, Literal, TypeAlias

import numpy as np

from emit import driver
from emit.arrays import dlpack
from emit.arrays.device_array import DeviceArray
from emit.arrays.memory import NDArray, alias
from emit.arrays.view import reach, row_major
from emit.dtypes import DType, as_dtype
from emit.target import VECTOR_BYTES
from pycute import Tensor
from pycute.layout import LayoutBase

Kind = Literal["numpy", "torch", "cupy", "own", "dlpack", "interface"]
# An object of a library that is never imported here, and so has no type that could be checked.
Foreign: TypeAlias = Any

_dtype = functools.cache(as_dtype)


@dataclass(slots=True)
class Array:
    """One argument of one call. Strides are in elements."""

    kind: Kind
    source: Foreign  # what the caller gave
    keep: object  # what keeps `pointer` valid
    pointer: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: int | None = None  # None on the host
    stream: int | None = None  # where its library queues work on it; None if that cannot be known
    read_only: bool = False
    original: NDArray | None = None  # if `keep` is a copy: what must be updated after a write

    @property
    def key(self) -> tuple[DType, tuple[int, ...], tuple[int, ...], int, int]:
        """The fields of its `View`, after the slot."""
        return self.dtype, self.shape, self.strides, 0, gcd(self.pointer, VECTOR_BYTES)

    def numpy(self, pointer: int | None = None) -> NDArray:
        """The elements of a host array, or of a copy of its memory."""
        return alias(self.pointer if pointer is None else pointer, self.dtype, self.shape, self.strides, self.keep)


@functools.lru_cache(maxsize=256)
def _kind_of_type(cls: type) -> Kind | None:
    if issubclass(cls, np.ndarray | np.generic):
        return "numpy"
    if issubclass(cls, DeviceArray):
        return "own"
    if issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "torch"
    if issubclass(cls, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return "cupy"
    return "dlpack" if hasattr(cls, "__dlpack__") else None


@functools.lru_cache(maxsize=256)
def is_array_type(cls: type) -> bool:
    return _kind_of_type(cls) is not None and not issubclass(cls, np.generic)


def kind_of(x: object) -> Kind | None:
    kind = _kind_of_type(type(x))  # type: ignore[arg-type, unused-ignore]
    if kind or isinstance(x, type):
        return kind
    if hasattr(x, "__cuda_array_interface__"):
        return "interface"
    return "numpy" if hasattr(x, "__array_interface__") else None


def split_layout(x: object) -> tuple[object, LayoutBase | None, int] | None:
    """For an array or a `pycute.Tensor` over one: the array, the layout if any, and its offset. Otherwise None."""
    if isinstance(x, Tensor):
        return (x.data, x.layout, x.offset) if kind_of(x.data) else None
    return (x, None, 0) if type(x) not in (int, bool, str) and not isinstance(x, np.generic) and kind_of(x) else None


def current_stream(arrays: Sequence[Foreign]) -> int:
    """The current stream of the first library here that has one."""
    for x in arrays:
        kind = kind_of(x)
        if kind == "torch" and x.is_cuda:
            torch = sys.modules["torch"]
            # The public function takes microseconds longer.
            current = getattr(torch._C, "_cuda_getCurrentRawStream", None) or torch.cuda.current_stream
            return driver.stream_handle(current(x.get_device()))
        if kind == "cupy":
            return driver.stream_handle(sys.modules["cupy"].cuda.get_current_stream(x.device.id))
    return 0


def describe(x: Foreign, stream: int) -> Array:
    """Look at an array, which is about to be used on `stream`."""
    kind = kind_of(x)
    if kind == "numpy":
        return _from_numpy(x)
    if kind == "own":
        return Array(kind, x, x, x.pointer, x.dtype, x.shape, row_major(x.shape), x.device, 0)
    if kind == "torch":
        found = _from_torch(x)
    elif kind == "cupy":
        strides = _in_elements(x.shape, x.strides, x.dtype)
        found = Array(kind, x, x, x.data.ptr, _native(x.dtype), x.shape, strides, x.device.id, current_stream([x]))
    elif kind == "dlpack":
        found = _from_dlpack(x, stream)
    elif kind == "interface":
        found = _from_interface(x)
    else:
        given = "a pycute.Tensor, which only emit.copy and kernels take" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"expected an array (numpy, PyTorch, CuPy, JAX or DLPack), but got {given}")
    if not found.pointer and 0 not in found.shape:
        raise TypeError(f"this {type(x).__name__} has no memory of its own: its address is null")
    if found.pointer % _part_size(found.dtype):
        if found.device is not None:
            raise ValueError(f"its address {found.pointer:#x} is not aligned to its type, {found.dtype}")
        _use_copy(found, found.numpy())
    return found


def empty_like(model: Array, shape: tuple[int, ...], dtype: DType) -> Foreign:
    """A row-major array beside `model`, from its library's allocator where that can be reached."""
    if model.kind == "torch":
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=model.source.device)
    if model.kind == "cupy":
        with model.source.device:
            return sys.modules["cupy"].empty(shape, dtype)
    return np.empty(shape, dtype) if model.device is None else DeviceArray(shape, dtype, model.device)


def adopt(model: Array, result: Foreign) -> Foreign:
    """A finished result from `empty_like`, as an array of the same kind as `model`."""
    if model.kind != "dlpack" or not hasattr(model.source, "__array_namespace__"):
        return result
    namespace = model.source.__array_namespace__()
    if model.device is None:
        return namespace.asarray(result, device=model.source.device)
    return namespace.from_dlpack(result)


def _from_numpy(x: Foreign) -> Array:
    if hasattr(x, "mask") and np.any(x.mask):
        raise TypeError("a kernel would ignore its mask: fill it first")
    host = np.asarray(x)
    dtype = _dtype(host.dtype)
    pointer, read_only = host.__array_interface__["data"]
    strides = tuple([stride // dtype.itemsize for stride in host.strides])
    found = Array(
        "numpy", x, host, pointer, dtype, host.shape, strides, read_only=read_only or isinstance(x, np.generic)
    )
    if not host.dtype.isnative or gcd(*host.strides) % dtype.itemsize or pointer % _part_size(dtype):
        _use_copy(found, host)
    return found


def _use_copy(found: Array, host: NDArray) -> None:
    """Stand a native, aligned copy in for an array that no kernel could address."""
    copy = found.keep = host.astype(found.dtype)
    found.pointer, found.original = copy.ctypes.data, host
    found.strides = _in_elements(copy.shape, copy.strides, found.dtype)
    found.read_only |= host.size > 1 and any(n > 1 and not s for n, s in zip(host.shape, host.strides, strict=True))


def has_memory(tensor: Foreign) -> bool:
    """Whether a PyTorch tensor's storage is real, and holds all its elements. A slice's pointer does not say so."""
    try:
        storage = tensor.untyped_storage()
        if storage.device.type == "meta" or not tensor.numel():
            return bool(storage.device.type != "meta")
        end = tensor.storage_offset() + reach(tensor.shape, tensor.stride())[1] + 1
        return bool(storage.data_ptr() and end * tensor.element_size() <= storage.nbytes())
    except RuntimeError:
        return False


def has_tangent(tensor: Foreign) -> bool:
    """Whether a PyTorch tensor is a dual one, in forward-mode differentiation."""
    try:
        return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None
    except RuntimeError:  # It cannot be asked inside a dispatch mode, by when autograd has seen to any tangent.
        return False


def is_recorded() -> bool:
    """Whether PyTorch's `make_fx` is recording its operators, among which a launch would be missing."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def _from_torch(x: Foreign) -> Array:
    torch = sys.modules["torch"]
    if torch.jit.is_tracing():
        raise TypeError("torch.jit.trace would leave this call out: use the operators in emit.torch")
    if x.layout is not torch.strided or x.is_nested or not (x.is_cuda or x.is_cpu):
        raise TypeError(f"expected a dense tensor on the CPU or a GPU, but got a {x.layout} one on {x.device}")
    if not has_memory(x):
        raise TypeError(
            f"this {type(x).__name__} has no memory of its own for its elements. If it is fake, or stands for another"
            " tensor, use the operators in emit.torch; if its storage was freed or shrunk, restore that first"
        )
    plain = x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x
    pointer = plain.data_ptr()
    found = Array("torch", x, plain, pointer, _dtype(x.dtype), tuple(x.shape), plain.stride(), read_only=plain is not x)
    if x.is_cuda:
        found.device, found.stream = x.get_device(), current_stream([x])
    return found


def _from_dlpack(x: dlpack.Producer, stream: int) -> Array:
    if isinstance(x, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(f"this {type(x).__name__} has no memory of its own; kernels cannot run inside jax.jit")
    place = int(x.__dlpack_device__()[0])
    on_gpu = place in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    if not on_gpu and place not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise TypeError(f"it is on DLPack device type {place}, which is neither the CPU nor a CUDA GPU")
    capsule = dlpack.request(x, (stream or driver.LEGACY_STREAM) if on_gpu else None)
    tensor, read_only = dlpack.read(capsule)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
    read_only |= isinstance(x, getattr(sys.modules.get("jax"), "Array", ()))  # immutable, though its capsule is silent
    pointer, device = tensor.data and tensor.data + tensor.byte_offset, tensor.device_id if on_gpu else None
    return Array("dlpack", x, capsule, pointer, tensor.dtype, shape, strides, device, read_only=read_only)


def _from_interface(x: Foreign) -> Array:
    interface = x.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a kernel would ignore its mask: fill it first")
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    dtype = _native(x.dtype if dtype.kind == "V" and isinstance(getattr(x, "dtype", None), np.dtype) else dtype)
    strides = _in_elements(shape, interface["strides"], dtype) if interface.get("strides") else row_major(shape)
    pointer, read_only = interface["data"]
    device = driver.device_of(pointer) if pointer else driver.device().ordinal
    stream = None if interface.get("stream") is None else driver.stream_handle(interface["stream"])
    return Array("interface", x, x, pointer or 0, dtype, shape, strides, device, stream, read_only)


def _native(dtype: DType) -> DType:
    if not dtype.isnative:
        raise TypeError(f"a device array must have the GPU's byte order, but its type is {dtype.str}")
    return _dtype(dtype)


def _in_elements(shape: Sequence[int], strides: Sequence[int], dtype: DType) -> tuple[int, ...]:
    if any(size > 1 and stride % dtype.itemsize for size, stride in zip(shape, strides, strict=True)):
        raise ValueError(f"its strides of {tuple(strides)} bytes are not whole elements of {dtype}")
    return tuple([stride // dtype.itemsize for stride in strides])


def _part_size(dtype: DType) -> int:
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
