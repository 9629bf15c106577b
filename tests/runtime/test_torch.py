"""PyTorch's CPU tensors, and the operators on both devices. `make test-torch` runs these."""

import subprocess
import sys
from pathlib import Path

import pytest

import emit

torch = pytest.importorskip("torch")
pytest.importorskip("emit.torch")
pytestmark = pytest.mark.filterwarnings("ignore:running in the simulator")

functional = torch.nn.functional
EXAMPLES = Path(__file__).parents[2] / "examples" / "pytorch"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    torch.manual_seed(0)
    return request.param


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def check_with_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64], ids=str)
def test_tensors_come_back_as_tensors(device, dtype):
    a, b = (torch.randint(-3, 4, shape, device=device).to(dtype) for shape in ((9, 16), (24, 16)))
    torch.testing.assert_close(emit.gemm(a, b.T), a @ b.T, rtol=0, atol=0)


def test_lazy_conjugation_and_negation_are_honoured(device):
    z = torch.randn(4, 4, dtype=torch.complex64, device=device)
    for x in (z, z, z, z.conj(), z.imag, z.imag, z.imag, z.conj().imag):
        torch.testing.assert_close(emit.gemm(x, x.T.clone()), x @ x.T)


def test_gradients_are_never_dropped_silently(device):
    (a,) = leaves(device, (4, 4), dtype=torch.float32)
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(emit.gemm(a, a), a @ a)
    with pytest.raises(ValueError, match="a requires gradients"):
        emit.gemm(a, a)


def test_autograd_notices_that_out_was_overwritten(device):
    (w,) = leaves(device, (4, 4), dtype=torch.float32)
    x, out = torch.ones(2, 4, 4, device=device)[0], torch.ones(4, 4, device=device)
    for _ in range(3):
        loss = (w * out).sum()
        emit.gemm(x, x, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        out = torch.empty(4, 4, device=device)
        assert emit.gemm(x, x, out=out).eq(4).all()


def test_tensors_with_no_plain_memory_are_refused():
    x = torch.eye(4)
    for odd in (x.to_sparse(), x.to("meta")):
        with pytest.raises(TypeError, match="b: expected a dense tensor"):
            emit.gemm(x, odd)


@pytest.mark.parametrize("epilogue", [None, "relu", "silu"])
def test_opcheck(device, epilogue):
    a, b, c = leaves(device, (2, 3, 4), (4, 5), (5,), dtype=torch.float32)
    torch.library.opcheck(torch.ops.emit.gemm.default, (a, b, c, None, epilogue, 2.0, 0.5, None))


@pytest.mark.parametrize("epilogue", ACTIVATIONS)
def test_gradcheck(device, epilogue):
    def fused(a, b, c):
        return torch.ops.emit.gemm(a, b, c, None, epilogue, 0.5, -2.0, None)

    inputs = leaves(device, (2, 3), (3, 2), (2,))
    assert torch.autograd.gradcheck(fused, inputs)
    assert torch.autograd.gradgradcheck(fused, inputs, fast_mode=True)


SHAPES = [
    [(3, 4), (4, 5), (3, 1)],
    [(2, 3, 4), (4, 5), (5,)],
    [(2, 1, 3, 4), (3, 4, 5), ()],
    [(4,), (2, 4, 5), (5,)],
    [(3, 4), (4,), (3,)],
    [(4,), (4,), ()],
    [(0, 4), (4, 5), (5,)],
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradients_follow_broadcasting(device, shapes, dtype):
    a, b, c = inputs = leaves(device, *shapes, dtype=dtype)
    check_with_gradients(emit.torch.gemm(a, b, c, alpha=2, beta=3), 2 * a @ b + 3 * c, inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear(device, activation):
    inputs = leaves(device, (2, 3, 8), (5, 8), (5,))
    expected = ACTIVATIONS[activation](functional.linear(*inputs))
    with torch.no_grad():
        torch.testing.assert_close(emit.torch.linear(*inputs, activation), expected)
    check_with_gradients(emit.torch.linear(*inputs, activation), expected, inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    inputs = leaves(device, (3, 8), (5, 8), (5,), dtype=torch.float32)
    with torch.autocast(device, dtype):
        ours, theirs = emit.torch.linear(*inputs), functional.linear(*inputs)
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)
    ours.sum().backward()
    assert [x.grad.dtype for x in inputs] == [torch.float32] * 3


def test_compiling_needs_no_graph_break(device):
    def mlp(x, w, bias, linear=emit.torch.linear):
        return linear(linear(x, w, bias, "gelu"), w.t(), None, "relu") + 1

    def eager(x, w, bias, activation):
        return ACTIVATIONS[activation](functional.linear(x, w, bias))

    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    for rows in (3, 7):
        inputs = leaves(device, (2, rows, 8), (5, 8), (5,))
        check_with_gradients(compiled(*inputs), mlp(*inputs, eager), inputs)


@emit.kernel
def scaled_power(x, scale, out, *, power):
    i = emit.block_idx.x * 32 + emit.thread_idx.x
    with emit.when(i < x.shape[0]):
        out[i] = scale * (x[i] if power == 1 else x[i] * x[i])


def allocate(x: torch.Tensor, scale: float = 1.0, *, power: int = 2) -> torch.Tensor:
    return torch.empty_like(x)


def test_a_users_kernel_becomes_an_operator(device):
    operator = emit.torch.register(
        "emit_tests::scaled_power",
        scaled_power,
        allocate,
        grid=lambda x, *_, **__: (len(x) + 31) // 32,
        block=32,
        backward=lambda grad, x, scale, *, power: (grad * operator(x, 2 * scale, power=1), None),
        autocast=True,
    )
    (x,) = leaves(device, (40,))
    check_with_gradients(operator(x), x * x, [x])
    check_with_gradients(torch.compile(operator, fullgraph=True, backend="aot_eager")(x, 0.5), 0.5 * x * x, [x])
    torch.library.opcheck(operator, (x, 0.5))
    with torch.autocast(device, torch.bfloat16):
        assert operator(x.float()).dtype == torch.bfloat16


def test_the_transformer_example():
    subprocess.run([sys.executable, EXAMPLES / "transformer.py"], check=True)


@pytest.mark.parametrize("script", [EXAMPLES / "tensor_parallel_mlp.py", Path(__file__).with_name("sharded_cases.py")])
def test_two_processes_match_one(script):
    subprocess.run([*TORCHRUN, script], check=True, timeout=600)


def test_an_epilogue_sees_a_captured_tensor_change():
    a, gain = torch.ones(8, 8), torch.zeros(())
    for value in (2, 3):
        gain.fill_(value)
        assert (emit.gemm(a, a, epilogue=lambda x: x * gain.item(), backend="sim") == 8 * value).all()
