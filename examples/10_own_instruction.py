"""Add an instruction that the language lacks. Its PTX runs on the GPU, and its numpy meaning in the simulator."""

import numpy as np

import emit
from pycute import local_tile

BYTES = (emit.int8, 4)  # four neighbouring elements, packed into one register


@emit.instruction(
    "dp4a.s32.s32 $d, $a, $b, 0;", outputs={"d": emit.int32}, inputs={"a": BYTES, "b": BYTES}, since="sm_61"
)
def dot4(a, b):
    return (a.astype(np.int32) * b).sum(axis=-1)


@emit.kernel
def row_dots(A, B, result):
    """A warp takes the dot product of two rows of 512 bytes."""
    row, lane = emit.block_idx.x, emit.thread_idx.x
    a, b = (local_tile(X[row, :], 16, lane) for X in (A, B))
    total = emit.warp_reduce(emit.reduce(dot4(a, b)))
    with emit.when(lane == 0):
        result[row] = total
        emit.printf("row {}: {}", row, total)


if __name__ == "__main__":
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 3, 512), dtype=np.int8)
    result = np.zeros(3, np.int32)
    row_dots.launch(a, b, result, grid=3, block=32)
    np.testing.assert_array_equal(result, (a.astype(np.int32) * b).sum(axis=1))
