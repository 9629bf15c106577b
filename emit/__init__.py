"""A CUDA emitter driven by `pycute` layouts: a traced kernel language, a simulator, and fast kernels written in it."""

from emit import installation as installation  # first, since all else relies on what it checks

# isort: split
from emit import dtypes, lang, ops, parts, tile
from emit import moved as moved
from emit.arrays.device_array import DeviceArray, to_device
from emit.dtypes import (
    bfloat16,
    bits,
    bool_,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int4,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
    uint4,
    uint8,
    uint16,
    uint32,
    uint64,
)
from emit.errors import CompileError, DriverError, KernelFault
from emit.kernels.attention.plan import AttentionConfig, attention, attention_paged, attention_varlen
from emit.kernels.conv.convolving import conv
from emit.kernels.copying import copy as copy
from emit.kernels.einsum.contracting import einsum
from emit.kernels.gemm.activations import gelu, gelu_tanh, relu, silu
from emit.kernels.gemm.autotuning import autotune
from emit.kernels.gemm.blackwell.plan import BlackwellConfig
from emit.kernels.gemm.hopper.config import HopperConfig
from emit.kernels.gemm.matmul import gemm, plan_gemm
from emit.kernels.gemm.mma_core import MmaCore
from emit.kernels.gemm.planar import plan_planar_complex_gemm, planar_complex_gemm
from emit.kernels.grouped.matmul import grouped_gemm
from emit.kernels.quantised.int4_matrix import Int4Matrix
from emit.kernels.quantised.quantise import quantise
from emit.kernels.rows.softmax import SoftmaxConfig, softmax
from emit.lang import *  # type: ignore[assignment]  # noqa: F403
from emit.parts import BlockSwizzle
from emit.runtime.dispatch import simulated_gpu
from emit.runtime.jit import Kernel, kernel

# isort: split
# This is the host's call, which takes the place of the language's `copy`. Type checkers keep the first import.
from emit.kernels.copying import copy as copy  # noqa: F811

__version__ = "0.1.0"

__all__ = [
    "AttentionConfig",
    "BlackwellConfig",
    "BlockSwizzle",
    "CompileError",
    "DeviceArray",
    "DriverError",
    "HopperConfig",
    "Int4Matrix",
    "Kernel",
    "KernelFault",
    "MmaCore",
    "SoftmaxConfig",
    "attention",
    "attention_paged",
    "attention_varlen",
    "autotune",
    "bfloat16",
    "bits",
    "bool_",
    "conv",
    "dtypes",
    "einsum",
    "float4_e2m1fn",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "float64",
    "gelu",
    "gelu_tanh",
    "gemm",
    "grouped_gemm",
    "int4",
    "int8",
    "int16",
    "int32",
    "int64",
    "kernel",
    "lang",
    "ops",
    "parts",
    "plan_gemm",
    "plan_planar_complex_gemm",
    "planar_complex_gemm",
    "quantise",
    "relu",
    "silu",
    "simulated_gpu",
    "softmax",
    "tfloat32",
    "tile",
    "to_device",
    "uint4",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]
__all__ += lang.__all__
