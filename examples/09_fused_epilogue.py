"""A gated linear unit in one kernel. The epilogue is a Python function, traced into the library's own GEMM."""

import numpy as np

import emit


def gate(x, up, limit):
    """SiLU of the sums, clamped, times a second matrix. `x` and `up` are fragments, and `limit` is one number."""
    x = emit.minimum(x, limit)
    return x / (1 + emit.exp(-x)) * up


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b, bias, up = (rng.standard_normal(s).astype(np.float16) for s in ((100, 64), (64, 136), 136, (100, 136)))
    options = {"alpha": 0.25, "epilogue": gate, "epilogue_args": (up, 3.0)}
    result = emit.gemm(a, b, bias, **options)

    x = np.minimum(0.25 * a.astype(np.float64) @ b + bias, 3)
    np.testing.assert_allclose(result, x / (1 + np.exp(-x)) * up, rtol=2e-3, atol=1e-4)
    (kernel,) = emit.plan_gemm(a, b, bias, **options).kernels
    print(f"Right, in one launch of {kernel.name}.")
