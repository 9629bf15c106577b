"""`emit.attention`: checks a call, and picks the kernel and tiling that serve it."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from emit import dtypes
from emit.kernels import attention_ampere
from emit.kernels.attention_hopper import Tiling, hopper_attention
from emit.kernels.attention_order import balanced_order
from emit.kernels.permute import plan_copy
from emit.launch import dispatch
from emit.plan import Builder
from emit.view import NARROW, Scalar, View
from pycute import ceil_div

HEAD_SIZES = (64, 128)
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max) / 2


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
    arch: str | None = None,
    stream: Any = None,
    backend: str = "auto",
) -> Any:
    """`softmax(scale * q @ k.mT) @ v`, for float16 or bfloat16 arrays shaped (batch, heads, tokens, head size).

    The head size is 64 or 128, and `scale` is by default one over its root. `k` and `v` may have fewer heads than `q`,
    each serving a run of its heads. If `causal`, query `i` sees keys 0 to `i`, as in PyTorch.

    >>> import numpy as np
    >>> q, v = np.zeros((1, 1, 3, 64), np.float16), np.eye(3, 64, dtype=np.float16)[None, None]
    >>> attention(q, q, v, causal=True, backend="sim")[0, 0, :2, :3]
    array([[1. , 0. , 0. ],
           [0.5, 0.5, 0. ]], dtype=float16)
    """
    if not isinstance(causal, bool | np.bool_) and not (isinstance(causal, int) and causal in (0, 1)):
        raise TypeError(f"causal must be True or False, not {type(causal).__name__}; other masks are not supported")
    if scale is None:
        return dispatch(plan_attention, (q, k, v, out), (), {"causal": bool(causal)}, stream, backend, arch)
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a real number, not {type(scale).__name__}")
    if not abs(float(scale)) <= _HUGE:
        raise ValueError(f"scale must be finite in float32, but it is {scale}")
    # Hidden scores are minus infinity, which a scale of exactly 0 would turn into NaN.
    size = max(abs(float(scale)) * math.log2(math.e), _TINY)
    options = {"causal": bool(causal), "sign": -1 if scale < 0 else 1}
    return dispatch(plan_attention, (q, k, v, out), (size,), options, stream, backend, arch)


def plan_attention(
    builder: Builder,
    q: View,
    k: View,
    v: View,
    out: View | None,
    *,
    causal: bool,
    sign: int | None = None,
    tiling: Tiling | None = None,
) -> View:
    """If the scale has a `sign`, its size, in base 2, is the call's scalar."""
    _check(q, k, v, out)
    if builder.target.sm < 80:
        raise ValueError(f"attention needs the tensor cores of sm_80 or later, but the target is {builder.target}")
    out = out or builder.output(q.shape, q.dtype)
    if not out.size:
        return out
    if not k.size:  # an empty sum, as in PyTorch
        plan_copy(builder, builder.scratch((1,), q.dtype, zero=True).broadcast_to(out.shape), out)
        return out
    result = out if _is_ready(out) else builder.scratch(out.shape, out.dtype)
    batch, heads, queries, head = q.shape
    q, k, v = (_ready(builder, x).broadcast_to(batch, *x.shape[1:]) for x in (q, k, v))
    scale = Scalar(0, dtypes.float32) if sign else math.log2(math.e) / math.sqrt(head)
    arguments = (*(x.permute(2, 3, 1, 0) for x in (q, k, v, result)), scale)
    flags: dict[str, Any] = {"causal": causal, "negate": sign == -1}
    if builder.target.supports("sm_90a"):
        builder.config = tiling = tiling or _choose(queries, k.shape[2], head, causal)
        rows, keys = tiling.tile[0] * tiling.cluster, tiling.keys
        seen = [min(k.shape[2], end) if causal else k.shape[2] for end in range(rows, queries + rows, rows)]
        blocks = min(len(seen) * batch * heads, max(1, builder.sms // tiling.cluster))
        head_bytes = ceil_div(4 * head * max(seen) * k.shape[1], heads)
        order = balanced_order([2 * ceil_div(n, keys) + 1 for n in seen], batch * heads, blocks, head_bytes)
        sizes: dict[str, Any] = {"grid": blocks * tiling.cluster, "block": tiling.threads, "cluster": tiling.cluster}
        builder.launch(hopper_attention, *arguments, order, **sizes, tiling=tiling, **flags)
    else:
        grid, block = ceil_div(queries, attention_ampere.TILE[0]) * batch * heads, 32 * attention_ampere.WARPS
        builder.launch(attention_ampere.ampere_attention, *arguments, grid=grid, block=block, head=head, **flags)
    if result is not out:
        plan_copy(builder, result, out)
    return out


def _choose(queries: int, keys: int, head: int, causal: bool) -> Tiling:
    if head == 64:
        return Tiling(64, 3, 128, slots=1)
    return Tiling(128, 2, 128)


def _check(q: View, k: View, v: View, out: View | None) -> None:
    if q is None or k is None or v is None:
        raise TypeError("q, k and v must be arrays, not None")
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"attention takes arrays shaped (batch, heads, tokens, head size), but {shapes}")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (dtypes.float16, dtypes.bfloat16):
        raise TypeError(f"q, k and v must all be float16 or all bfloat16, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.shape[3] == k.shape[3] == v.shape[3] or q.shape[3] not in HEAD_SIZES:
        raise ValueError(f"the head size must be 64 or 128, and the same for all, but {shapes}")
    if k.shape != v.shape or k.shape[0] not in (1, q.shape[0]):
        raise ValueError(f"k and v must have one shape, with q's batch size or 1, but {shapes}")
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise ValueError(f"the heads of k and v must divide those of q, but {shapes}")
    if math.prod(q.shape[:2]) * ceil_div(q.shape[2], 128) * ceil_div(k.shape[2], 64) > NARROW or (
        max(q.shape[2], k.shape[2]) > NARROW // 2
    ):
        raise ValueError(f"the limits are 2^29 tokens, and 2^30 tiles of 128x64 scores in a call, but {shapes}")
    if out is not None and out.shape != q.shape:
        raise ValueError(f"out must have q's shape, {q.shape}, but it has {out.shape}")
    if out is not None and out.dtype != q.dtype:
        raise TypeError(f"out must be {q.dtype}, as q is, not {out.dtype}")


def _is_ready(x: View) -> bool:
    """Whether each token's features can move in 16-byte pieces, by TMA too."""
    *others, tokens, features = x.strides
    return features == 1 and x.alignment == 16 and tokens > 1 and all(s == 0 or s > 1 for s in others)


def _ready(builder: Builder, x: View) -> View:
    if _is_ready(x):
        return x
    packed = builder.scratch(x.shape, x.dtype)
    plan_copy(builder, x, packed)
    return packed
