"""`emit.copy`: between any two layouts of one shape, converting the type."""

from __future__ import annotations

from typing import Any

import pycute
from emit import lang
from emit.jit import kernel
from emit.lang import Tensor
from emit.launch import dispatch
from emit.plan import Builder
from emit.view import View
from pycute.expr import ceil_div

THREADS = 256


def copy(src: Any, dst: Any, *, stream: Any = None, backend: str = "auto") -> Any:
    """Copy `src` to `dst`, converting the type, and return `dst`."""
    return dispatch(plan_copy, (src, dst), (), {}, stream, backend)


def plan_copy(builder: Builder, src: View, dst: View) -> None:
    """Add the launches that copy one view to another of its shape."""
    if src.shape != dst.shape:
        raise ValueError(f"src and dst must have one shape, but they have {src.shape} and {dst.shape}")
    if dst.dtype.kind == "c":
        src, dst = src.as_real(), dst.as_real()
    order = sorted(range(dst.ndim), key=lambda mode: abs(dst.strides[mode]))
    src, dst = src.permute(order)[..., None], dst.permute(order)[..., None]
    builder.launch(copy_elements, src, dst, grid=ceil_div(dst.size, THREADS), block=THREADS)


@kernel
def copy_elements(src: Tensor, dst: Tensor) -> None:
    """One element for each thread."""
    i = lang.let(lang.block_idx.x * THREADS + lang.thread_idx.x)
    lang.release_later_grids()
    lang.wait_for_earlier_grids()
    with lang.when(i < pycute.size(dst)):
        dst[i] = src[i].astype(dst.dtype)
