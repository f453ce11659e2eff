"""How a norm's backward pass spreads its rows over a few programs, which take blocks in turn.

Each program sums the weight's gradient in its registers, so the order of that sum is fixed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, num_warps_field
from kgen.kit.targets import Target

TEMPLATE = "norm/backward.py.jinja"
_USUAL_ELEMENTS = 4096  # 16 for each thread of 8 warps, with which two programs fit the registers
_SCRATCH = 16_384  # bytes of shared memory for the sums across warps


@dataclass(frozen=True)
class BackwardTile:
    block_rows: int = fields.power_of_two("Rows in one turn of a program.", 1, 256)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Turns whose loads are under way at once.", 1, 5)
    programs: int = fields.integer("Programs for each multiprocessor.", 1, 16)


class BackwardStage(Stage[BackwardTile]):
    tile_type = BackwardTile
    buckets = (Bucket(None, (4096, 32_768)),)
    templates = (TEMPLATE,)
    backward = True

    def __init__(self, name: str, width: int, bytes_loaded: int) -> None:
        """A block's rows have `width` elements, and it loads that many bytes for each of them."""
        self.name, self._width, self._bytes_loaded = name, width, bytes_loaded
        self.usual_rows = min(max(_USUAL_ELEMENTS // width, 1), 256)

    def heuristic(self, target: Target, bucket: Bucket) -> BackwardTile:
        elements = self.usual_rows * self._width
        num_warps = min(max(elements // 512, 1), 16)
        programs = 16 // num_warps
        room = target.shared_memory // programs
        stages = next((n for n in (3, 2) if self._shared_memory(self.usual_rows, n) <= room), 1)
        return BackwardTile(self.usual_rows, num_warps, stages, programs)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[BackwardTile]:
        heights = dict.fromkeys(max(self.usual_rows // divisor, 1) for divisor in (1, 2))
        for rows, warps, stages, programs in product(heights, (4, 8, 16), (1, 3, 4), (1, 2, 4)):
            if 16 <= warps * programs <= 32:
                yield BackwardTile(rows, warps, stages, programs)

    def why_invalid(self, tile: BackwardTile, target: Target) -> str | None:
        if tile.block_rows > 1 and tile.block_rows * self._width > 8 * _USUAL_ELEMENTS:
            return f"{tile.block_rows} rows of this width need more registers than there are"
        if self._shared_memory(tile.block_rows, tile.num_stages) > target.shared_memory:
            return f"{tile.num_stages} stages of these rows need more shared memory than there is"
        return super().why_invalid(tile, target)

    def _shared_memory(self, rows: int, stages: int) -> int:
        return (stages - 1) * rows * self._width * self._bytes_loaded + _SCRATCH
