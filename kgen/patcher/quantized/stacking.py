"""Which projections of one input share a launch, and their manifest entries. It needs no torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .packing import Packing


class Weights(NamedTuple):
    """How the projections of one input are stored."""

    packings: tuple[Packing | None, ...]  # None for a plain one
    are_alike: bool = True  # in their order of columns and the dtype of their scales

    def share_a_launch(self, rows: Sequence[int], gated: bool) -> bool:
        """Each part of a kernel's weights must start a block of scales, as must a gated half."""
        packing, ends = self.packings[0], [sum(rows) // 2] if gated else rows[:-1]
        block = packing.scale_rows if packing else 1
        return self.are_alike and len(set(self.packings)) == 1 and not any(n % block for n in ends)

    def entries(self, role: str, dense: dict[str, Any], rows: Sequence[int]) -> dict[str, Any]:
        """What replaces a role's GEMM: one kernel, or else one for each, with no gating."""
        gated = dense.get("epilogue", "").endswith("_mul")
        if self.share_a_launch(rows, gated):
            return {role: packed(dense, self.packings[0])}
        ungated = {key: value for key, value in dense.items() if key != "epilogue"}
        return {
            apart(role, index): packed(ungated | {"n": n}, packing)
            for index, (n, packing) in enumerate(zip(rows, self.packings, strict=True))
        }


def apart(role: str, index: int) -> str:
    """The role of a projection that has a launch of its own."""
    return f"{role} {index}"


def packed(dense: dict[str, Any], packing: Packing | None) -> dict[str, Any]:
    """The entry of a GEMM, for weights that may be packed."""
    return dense | {"family": "quantized_gemm", **packing.parameters} if packing else dense
