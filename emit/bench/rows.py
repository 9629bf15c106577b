"""The rows of the table: what is timed, against which peer, and the figures that each must reach and aims for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from emit.bench import latency, workloads
from emit.bench.workloads import Workload


class Case(NamedTuple):
    """`function(*arguments, **options)` gives a workload to measure, or else measurements."""

    name: str
    function: Callable[..., Workload | dict[str, Any]]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> dict[str, Any]:
        made = self.function(*self.arguments, **self.options)
        return workloads.measure(made) if isinstance(made, Workload) else made


class Row(NamedTuple):
    """The figure is the geometric mean of the peer's time over ours. No single case may be under `least`."""

    key: str
    work: str
    peer: str
    cases: list[Case]
    floor: float | None = None
    aim: float | None = None
    least: float | None = None
    by_worst: bool = False  # for cases that are not alike, where the figure is the worst one's


def _name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def products(
    *shapes: tuple[int, int, int], kind: Callable[..., Workload] = workloads.gemm, note: str = "", **options: Any
) -> list[Case]:
    return [Case(f"{_name(shape)} {note}".strip(), kind, (shape,), options) for shape in shapes]


def _attention(backend: str) -> list[Case]:
    shape = (4, 16, 4096, 128)
    return [
        Case(_name(shape) + " causal" * causal, workloads.attention, (shape, causal, backend), {})
        for causal in (False, True)
    ]


_CUBE = (4096, 4096, 4096)
_LARGE = products((2048,) * 3, _CUBE, (8192,) * 3, (4096, 6144, 4096), (4096, 28672, 4096), (4096, 4096, 14336))
_MIDDLING = products((1024,) * 3, (1536, 3072, 768), (3000, 5000, 2000), (512, 512, 32768), (480, 280, 224))
_SKINNY = products((1, 4096, 4096), (16, 14336, 4096), (64, 4096, 14336), (128, 6144, 4096))
_LAYOUTS = [
    *(case for a, b in ("KN", "MK", "MN") for case in products(_CUBE, note=f"{a}- by {b}-major", majors=a + b)),
    *products((512,) * 3, note="batch of 64", batch=(64,)),
]
_PERMUTATIONS = [
    Case(f"{dtype} {_name(shape)} to {''.join(map(str, order))}", workloads.permutation, (shape, order, dtype), {})
    for shape, order, dtype in (
        ((16384, 16384), (1, 0), "int8"),
        ((16384, 16384), (1, 0), "bfloat16"),
        ((10000, 9000), (1, 0), "float32"),
        ((12001, 13003), (1, 0), "bfloat16"),
        ((640, 800, 720), (2, 1, 0), "int8"),
        ((300, 500, 600), (2, 0, 1), "float32"),
        ((16, 4096, 32, 128), (0, 2, 1, 3), "bfloat16"),
        ((256, 256, 56, 56), (0, 2, 3, 1), "bfloat16"),
        ((512, 512, 512, 3), (0, 3, 1, 2), "int8"),
        ((96, 80, 112, 100), (3, 1, 0, 2), "float32"),
    )
]
_SOFTMAX = [
    Case(f"{dtype} 16384x{columns}", workloads.softmax, ((16384, columns), dtype), {})
    for dtype in ("bfloat16", "float32")
    for columns in (1024, 4096, 32768)
]
_FIRST = [
    Case("a process's first kernel", latency.first_call, (4096, "bfloat16"), {}),
    Case("its second kernel", latency.first_call, (4096, "float16"), {}),
]

ROWS = [
    Row("large", "Large", "cuBLAS", _LARGE, 1.0, 1.05, least=0.95),
    Row("middling", "Middling", "cuBLAS", _MIDDLING, 0.95, 1.1),
    Row("skinny", "Skinny", "cuBLAS", _SKINNY, 0.97, 1.1),
    Row("unaligned", "Unaligned", "cuBLAS", products((4097,) * 3, (4096, 50257, 768)), 3, 5),
    Row("layouts", "Other layouts, and a batch", "cuBLAS", _LAYOUTS, 0.95, 1.05),
    Row("int8", "int8", "torch._int_mm", products(_CUBE, dtype="int8"), 1.3, 1.7),
    Row("fp8", "fp8", "cuBLAS", products(_CUBE, dtype="float8_e4m3fn"), 0.95, 1.05),
    Row("tf32", "tf32", "cuBLAS", products(_CUBE, dtype="float32", math="tf32"), 0.95, 1.05),
    Row("float32", "float32", "cuBLAS", products(_CUBE, dtype="float32"), 0.85, 1.0),
    Row("float64", "float64", "cuBLAS", products(_CUBE, dtype="float64"), 0.85, 1.0),
    Row("planar", "Planar complex", "four cuBLAS calls", products(_CUBE, kind=workloads.planar_complex), 0.95, 1.1),
    Row("gelu", "Bias and tanh-GELU", "cuBLASLt, fused", products(_CUBE, kind=workloads.bias_gelu), 1.0, 1.1),
    Row("gated", "silu(a @ b) * g", "PyTorch, unfused", products(_CUBE, kind=workloads.gated_silu), 1.2, 1.4),
    Row("mma-sync", "float16 with mma.sync alone", "cuBLAS", products(_CUBE, dtype="float16", arch="sm_80"), 0.5),
    Row("copy", "Transposes and permutations", "a plain copy", _PERMUTATIONS, 0.8, 0.95),
    Row("attention", "Attention", "PyTorch's flash", _attention("FLASH_ATTENTION"), 1.5, least=1.5),
    Row("attention-cudnn", "Attention", "cuDNN", _attention("CUDNN_ATTENTION"), aim=1.0),
    Row("softmax", "Softmax", "torch.softmax", _SOFTMAX, 1.0, least=1.0),
    Row("host", "Host time of a warm call", "torch.mm", [Case("256x256x256", latency.warm_call, (256,), {})], 1.0, 1.5),
    Row("first-call", "First call, cache empty", "Triton", _FIRST, 0.5, 1.0, by_worst=True),
]
