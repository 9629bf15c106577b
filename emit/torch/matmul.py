"""`emit.gemm` as the operator `emit::gemm`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import emit
from emit.torch.operators import follow_autocast

# Each activation, and the gradient of its input given that of its output.
_ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "relu": (functional.relu, lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0)),
    "gelu": (functional.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": (
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
    "silu": (functional.silu, lambda grad, x: grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))),
}

_library = torch.library.Library("emit", "DEF")
# DTensor caches its choice of sharding by the tensors and by the arguments from the first integer or dtype on, so
# `epilogue`, on which that choice depends, has to follow `out_dtype`.
_library.define(
    "gemm(Tensor a, Tensor b, Tensor? c, ScalarType? out_dtype, str? epilogue, float alpha, float beta, str? math)"
    " -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
operator = torch.ops.emit.gemm.default


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    out_dtype: torch.dtype | None = None,
    epilogue: str | None = None,
    math: str | None = None,
) -> Tensor:
    """`epilogue(alpha * (a @ b) + beta * c)`, with gradients. The arguments are those of `emit.gemm`."""
    if epilogue is not None and epilogue not in _ACTIVATIONS:
        raise ValueError(f"epilogue must be one of {', '.join(_ACTIVATIONS)}, not {epilogue!r}")
    if a.ndim == 1 or b.ndim == 1:
        options: dict[str, Any] = {"alpha": alpha, "beta": beta, "out_dtype": out_dtype, "epilogue": epilogue}
        mode = -1 if b.ndim == 1 else -2
        c = c.unsqueeze(mode) if c is not None and c.ndim else c
        a, b = (a, b.unsqueeze(-1)) if b.ndim == 1 else (a.unsqueeze(0), b)
        return gemm(a, b, c, math=math, **options).squeeze(mode)
    if epilogue not in (None, "relu") and torch.is_grad_enabled():
        if a.requires_grad or b.requires_grad or (c is not None and c.requires_grad):
            # The gradient needs the activation's input, and keeping it is cheaper than multiplying a second time.
            return _ACTIVATIONS[epilogue][0](operator(a, b, c, out_dtype, None, alpha, beta, math))
    return operator(a, b, c, out_dtype, epilogue, alpha, beta, math)


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, *, math: str | None = None
) -> Tensor:
    """`torch.nn.functional.linear`, then "relu", "gelu", "gelu_tanh" or "silu"."""
    return gemm(input, weight.t(), bias, epilogue=activation, math=math)


def _run(a: Any, b: Any, c: Any, out_dtype: Any, epilogue: Any, alpha: float, beta: float, math: Any) -> Any:
    _check_ranks(a, b)
    if torch.is_grad_enabled():  # Any gradient has been recorded by now.
        a, b, c = (x.detach() if x is not None and x.requires_grad else x for x in (a, b, c))
    if c is None and alpha == 1:
        return emit.gemm(a, b, out_dtype=out_dtype, epilogue=epilogue, math=math)
    return emit.gemm(a, b, c, alpha=alpha, beta=beta, out_dtype=out_dtype, epilogue=epilogue, math=math)


def _fake(a: Any, b: Any, c: Any, out_dtype: Any, epilogue: Any, alpha: float, beta: float, math: Any) -> Any:
    _check_ranks(a, b)
    torch._check(a.shape[-1] == b.shape[-2], lambda: f"shapes {tuple(a.shape)} and {tuple(b.shape)} do not multiply")
    default = a.dtype if a.dtype.itemsize > 1 else torch.bfloat16 if a.dtype.is_floating_point else torch.int32
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=out_dtype or default)


def _check_ranks(a: Any, b: Any) -> None:
    if a.ndim < 2 or b.ndim < 2:
        raise ValueError(f"emit::gemm multiplies matrices, but got the shapes {tuple(a.shape)} and {tuple(b.shape)}")


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    a, b, c, ctx.out_dtype, ctx.epilogue, ctx.alpha, ctx.beta, ctx.math = inputs
    ctx.c_like = None if c is None else (c.shape, c.dtype)
    # relu's output has the sign of its input. Any other activation's input is computed again.
    ctx.save_for_backward(a, b, output if ctx.epilogue == "relu" else c if ctx.epilogue else None)


def _backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    a, b, extra = ctx.saved_tensors
    if ctx.epilogue:
        x = (
            extra
            if ctx.epilogue == "relu"
            else operator(a, b, extra, ctx.out_dtype, None, ctx.alpha, ctx.beta, ctx.math)
        )
        grad = _ACTIVATIONS[ctx.epilogue][1](grad, x)
    dtype = a.dtype if a.dtype.itemsize > 1 else torch.bfloat16  # 8 bits cannot hold a gradient

    def product(left: Any, right: Any, like: Any) -> Any:
        """Laid out as `like` is, which saves a transposing copy of every weight's gradient."""
        flip = like.stride(-2) == 1 and like.stride(-1) != 1
        left, right = (right.mT, left.mT) if flip else (left, right)
        result = operator(left.to(dtype), right.to(dtype), None, None, None, ctx.alpha, 1, ctx.math)
        return (result.mT if flip else result).sum_to_size(like.shape)

    grad_a = grad_b = grad_c = None
    if ctx.needs_input_grad[0]:
        grad_a = product(grad, b.mH, a)
    if ctx.needs_input_grad[1]:  # With one b for every batch, the batches are just more rows.
        grad_b = product(a.flatten(0, -2).mH, grad.flatten(0, -2), b) if b.ndim == 2 else product(a.mH, grad, b)
    if ctx.c_like and ctx.needs_input_grad[2]:
        shape, c_dtype = ctx.c_like
        grad_c = (grad if c_dtype.is_complex else grad.real).sum_to_size(shape)
        grad_c = grad_c if ctx.beta == 1 else ctx.beta * grad_c
    return grad_a, grad_b, grad_c, None, None, None, None, None


_library.impl("gemm", _run, "CompositeExplicitAutograd")
torch.library.register_fake(operator, _fake, lib=_library)
torch.library.register_autograd(operator, _backward, setup_context=_save, lib=_library)
follow_autocast("emit::gemm", operator)
