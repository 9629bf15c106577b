"""Element types. They are numpy dtypes; ml_dtypes supplies bfloat16 and the 8-bit floats."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = "np.dtype[Any]"

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
uint8: DType = np.dtype(np.uint8)
int16: DType = np.dtype(np.int16)
uint16: DType = np.dtype(np.uint16)
int32: DType = np.dtype(np.int32)
uint32: DType = np.dtype(np.uint32)
int64: DType = np.dtype(np.int64)
uint64: DType = np.dtype(np.uint64)
float8_e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)

INTEGERS = (int8, uint8, int16, uint16, int32, uint32, int64, uint64)
FLOAT8S = (float8_e4m3fn, float8_e5m2)
FLOATS = (*FLOAT8S, float16, bfloat16, float32, float64)
COMPLEXES = (complex64, complex128)  # host-side only: a kernel sees their real and imaginary parts
BY_NAME = {dtype.name: dtype for dtype in (bool_, *INTEGERS, *FLOATS, *COMPLEXES)}


def as_dtype(spelling: Any) -> DType:
    """The element type that a numpy type, a PyTorch type or a name stands for.

    >>> as_dtype("bfloat16").itemsize, as_dtype(np.float32)
    (2, dtype('float32'))
    """
    name = str(spelling).removeprefix("torch.")
    if name not in BY_NAME and spelling is not None:
        try:
            name = np.dtype(spelling).name
        except TypeError:
            pass
    if name not in BY_NAME:
        raise TypeError(f"unsupported element type {name}; the supported types are {', '.join(BY_NAME)}")
    return BY_NAME[name]
