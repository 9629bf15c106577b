"""The multiply step: what the consumers do with each stage of a ring whose tiles are A (M, K) and B (N, K)."""

from __future__ import annotations

from math import gcd

from emit import dtypes, lang
from emit.dtypes import DType
from emit.lang import Index, Tensor
from emit.parts.ring import Ring
from emit.parts.roles import WARPGROUP, Consumer
from pycute import TiledMMA, local_tile, size, wgmma_atom


class Multiply:
    """Sums on the tensor cores. A stage is released once the next one's first wgmmas are in flight.

    For each tile, call `start`, then `add` for each of one or more steps, and then `finish` before reading the sums.
    """

    def __init__(self, ring: Ring, me: Consumer) -> None:
        sA, sB = _checked_operands(ring, me)
        self.ring, self._tile = ring, (size(sA, 0), size(sB, 0))
        self.mma = self.tiled_mma(sA.dtype, sB.dtype, self._tile[1], me.warpgroups)
        warpgroup = self.mma.get_slice(WARPGROUP * me.warpgroup)
        self.tA, self.tB = warpgroup.partition_A(sA), warpgroup.partition_B(sB)
        self._in_use = lang.variable(hi=ring.stages - 1, name="in_use")  # the stage that the wgmmas in flight read

    @staticmethod
    def tiled_mma(a: DType, b: DType, columns: int, warpgroups: int) -> TiledMMA:
        """Warpgroups stacked along M, each with a wgmma as wide as the tile."""
        a_type, b_type = (dtypes.tfloat32 if dtype == dtypes.float32 else dtype for dtype in (a, b))
        return TiledMMA(wgmma_atom(columns, str(a_type), str(b_type)), (warpgroups, 1, 1))

    @staticmethod
    def registers(columns: int, depth: int = 1) -> int:
        """How many a thread needs for this step beside its sums, for stages `depth` rows of 128 bytes deep."""
        return 0

    def start(self) -> Tensor:
        """The registers for a new tile's sums."""
        return lang.mma_fragment(self.mma, "C", self._tile, name="sums")

    def add(self, sums: Tensor, step: Index, negate: bool = False) -> None:
        """Add the next stage's product, or subtract it. `step` counts from 0 in each tile."""
        if self.ring.stages < 2:
            raise lang.TraceError("Multiply holds a stage until the next has landed, so its ring needs at least 2")
        stage = self.ring.wait()
        tA, tB = self.tA[None, None, None, stage], self.tB[None, None, None, stage]
        # A warp stalls while it issues wgmmas, so after all of them it would release the last stage nearly a step late.
        early = 1 if size(tA, 2) % 8 else 2
        lang.wgmma_fence()
        lang.mma(self.mma, sums, _piece(tA, early, 0), _piece(tB, early, 0), accumulate=step > 0, negate=negate)
        lang.wgmma_commit()
        lang.wgmma_wait(1)
        self.ring.release(self._in_use.get(), step > 0)
        for k in lang.loop(1, size(tA, 2) // early, unroll=True):  # NVRTC is slower over wgmmas that are written out
            lang.mma(self.mma, sums, _piece(tA, early, k), _piece(tB, early, k), negate=negate)
        lang.wgmma_commit()
        self._in_use.set(stage)

    def finish(self) -> None:
        """Wait for the tile's last product."""
        lang.wgmma_wait(0)
        self.ring.release(self._in_use.get())


class PromotedMultiply(Multiply):
    """Each 128 bytes of K are summed afresh on the tensor cores, and then added in float32 outside them.

    fp8 tensor cores keep only about 14 bits of a running sum, so long sums need this.
    """

    @staticmethod
    def registers(columns: int, depth: int = 1) -> int:
        return columns // 2 * depth

    def start(self) -> Tensor:
        sums = super().start()
        sums.fill(0)
        return sums

    def add(self, sums: Tensor, step: Index, negate: bool = False) -> None:
        stage = self.ring.wait()
        tA, tB = self.tA[None, None, None, stage], self.tB[None, None, None, stage]
        for m in range(size(sums, 1)):
            partials = []
            for pairs in self.factors(local_tile(tA, (size(tA, 0), 1, size(tA, 2)), (0, m, 0)), tB):
                partials.append(lang.mma_fragment(self.mma, "C", self.mma.operand_shape("C"), name="partial"))
                lang.wgmma_fence()
                for number, (a, b) in enumerate(pairs):
                    lang.mma(self.mma, partials[-1], a, b, accumulate=number > 0, negate=negate)
                lang.wgmma_commit()
            for pending, partial in zip(reversed(range(len(partials))), partials, strict=True):
                lang.wgmma_wait(pending)
                if m == size(sums, 1) - 1 and not pending:
                    self.ring.release(stage)
                sums[None, m, 0] = sums[None, m, 0] + partial[None, 0, 0]

    def factors(self, tA: Tensor, tB: Tensor) -> list[list[tuple[Tensor, Tensor]]]:
        """For each sum that starts afresh, the pairs of partitions whose products it adds up."""
        return [[pair] for pair in zip(self.rows(tA), self.rows(tB), strict=True)]

    @staticmethod
    def rows(partition: Tensor) -> list[Tensor]:
        """A stage's partition, cut along K into rows of 128 bytes, which are four wgmmas deep."""
        wgmmas = gcd(4, size(partition, 2))
        return [_piece(partition, wgmmas, k) for k in range(size(partition, 2) // wgmmas)]

    def finish(self) -> None:
        """Nothing is left in flight."""


def _piece(partition: Tensor, wgmmas: int, k: Index) -> Tensor:
    """Piece `k` of a stage's partition, when that is cut along K into pieces that are so many wgmmas deep."""
    return local_tile(partition, (size(partition, 0), size(partition, 1), wgmmas), (0, 0, k))


def _checked_operands(ring: Ring, me: Consumer) -> tuple[Tensor, Tensor]:
    """wgmmas that do not divide a tile would read on into the next stage."""
    if len(ring.tiles) != 2:
        raise lang.TraceError(f"a product needs a ring with two loaders, of A and of B, not {len(ring.tiles)}")
    sA, sB = ring.tiles
    rows, depth = 64 * me.warpgroups, 256 // dtypes.bits(sA.dtype)
    if size(sA, 0) % rows:
        raise lang.TraceError(
            f"each consumer warpgroup multiplies 64 rows at a time, so with {me.warpgroups} of them A's tile must have "
            f"a multiple of {rows} rows, not {size(sA, 0)}"
        )
    if size(sA, 1) != size(sB, 1) or size(sA, 1) % depth:
        raise lang.TraceError(
            f"the tiles of A and B must have one length along K, which for {sA.dtype} is a multiple of {depth}; "
            f"not {size(sA, 1)} and {size(sB, 1)}"
        )
    return sA, sB
