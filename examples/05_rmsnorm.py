"""RMSNorm, reading each row once. The thread-value layout says which threads must add up which squares."""

import numpy as np

import emit
from emit import lang
from pycute import Layout, ceil_div, copy_atom, local_tile, make_identity_tensor, make_tiled_copy, round_up

# Four rows to a block and two warps to a row. Any other arrangement works too: `emit.reduce` follows it.
ROWS = make_tiled_copy(copy_atom("UniversalCopy<uint128_t>", 16), Layout((4, 64), (64, 1)), (1, 8))


@emit.kernel
def rmsnorm(X, W, Y, epsilon, *, columns):
    """Y = X / sqrt(mean(X ** 2) + epsilon) * W, for rows of up to `columns` elements."""

    def part(tensor):
        tile = local_tile(tensor, (ROWS.tile_shape[0], columns), (emit.block_idx.x, 0))
        return ROWS.get_slice(emit.thread_idx.x).partition_D(tile)

    exists = emit.inside(part(make_identity_tensor(X.shape)), X.shape)
    x, w = (part(t).load(where=exists).astype(emit.float32) for t in (X, W))
    mean_square = emit.reduce(x * x, "sum", mode=1, over=ROWS) / X.shape[1]
    lang.copy((x * emit.rsqrt(mean_square + epsilon) * w).astype(Y.dtype), part(Y), where=exists)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(emit.bfloat16) for shape in ((30, 1000), 1000))
    y = np.zeros_like(x)
    grid, columns = ceil_div(len(x), ROWS.tile_shape[0]), round_up(x.shape[1], ROWS.tile_shape[1])
    rmsnorm.launch(x, np.broadcast_to(w, x.shape), y, 1e-6, grid=grid, block=ROWS.threads, columns=columns)
    x, w, y = (array.astype(np.float64) for array in (x, w, y))
    np.testing.assert_allclose(y, x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * w, rtol=2**-8 + 1e-5)
    print(f"RMSNorm of {x.shape} is right to bfloat16's precision.")
