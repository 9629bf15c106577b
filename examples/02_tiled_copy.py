"""Copy a matrix tile by tile. One kernel serves every size, and its vectors are as wide as the arrays allow."""

import numpy as np

import emit
from emit import lang
from pycute import Layout, ceil_div, copy_atom, local_tile, make_identity_tensor, make_tiled_copy

TILE = (64, 64)
# 32 x 8 threads, numbered along the rows, each with 1 x 8 neighbouring elements.
COPY = make_tiled_copy(copy_atom("UniversalCopy<uint128_t>", 16), Layout((32, 8), (8, 1)), (1, 8))


@emit.kernel
def tiled_copy(A, B):
    def part(tensor):
        tile = local_tile(tensor, TILE, (emit.block_idx.x, emit.block_idx.y))
        return COPY.get_slice(emit.thread_idx.x).partition_S(tile)

    lang.copy(part(A), part(B), where=emit.inside(part(make_identity_tensor(A.shape)), A.shape))


if __name__ == "__main__":
    source = np.random.default_rng(0).standard_normal((100, 200)).astype(np.float16)
    for name, view in {"aligned": np.s_[:, :], "ragged": np.s_[:99, :131], "misaligned": np.s_[:, 1:]}.items():
        result, expected = np.zeros_like(source), np.zeros_like(source)
        expected[view] = source[view]
        sizes = {"grid": tuple(map(ceil_div, source[view].shape, TILE)), "block": COPY.threads}
        tiled_copy.launch(source[view], result[view], **sizes)
        np.testing.assert_array_equal(result, expected)
        wide = "uint4" in tiled_copy.compile(source[view], result[view], **sizes).source
        print(f"{name}: right, {'16 bytes' if wide else 'one element'} at a time")
