"""`emit.MmaCore`: a GEMM's configuration in CUTLASS's terms."""

from __future__ import annotations

from emit import dtypes
from emit.kernels.gemm.core_choices import CoreChoices
from emit.kernels.gemm.direct import derivation as direct
from emit.kernels.gemm.hopper import from_core
from emit.kernels.gemm.portable import derivation


class MmaCore(CoreChoices):
    """A `config` for `emit.gemm`. Shapes are (M, N, K); the operands' types and majorness come from the call.

    `tile` is a block's share of the product and `warp` a warp's; warps that split K add up their sums at the end.
    `instruction` is a shape, an atom or an atom's name: (1, 1, 1) is FMA. Without `warp` or `instruction`, one is
    picked to suit the call. `mainloop` and `stages` each follow from the other. `splits` blocks share each tile's K,
    and a second kernel adds their sums in order. `explain` shows all that is derived.

    >>> MmaCore(tile=(128, 128, 32), warp=(64, 64, 32), instruction=(16, 8, 16), stages=3).mainloop
    'multistage'
    >>> MmaCore(tile=(64, 64, 32), warp=(48, 32, 32))
    Traceback (most recent call last):
    ValueError: a 48-row warp tile does not divide a 64-row block tile
    """

    def explain(
        self,
        dtype: dtypes.TypeLike = "float16",
        a: str = "row",
        b: str = "column",
        *,
        arch: str = "sm_90a",
        math: str | None = None,
    ) -> str:
        """The thread maps, vector widths, shared-memory layouts and warp operator, for aligned operands.

        `a` and `b` say whether A (M, K) and B (K, N) are "row"- or "column"-major.
        """
        if not {a, b} <= {"row", "column"}:
            raise ValueError(f"an operand is 'row'- or 'column'-major, not {a!r} and {b!r}")
        explain = {"tma": from_core.explain, "direct": direct.explain}.get(self.mainloop, derivation.explain)
        return explain(self, dtypes.as_dtype(dtype), a, b, arch, math)
