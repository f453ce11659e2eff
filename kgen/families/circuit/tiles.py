"""How a step is cut into tasks. A bucket's size is the batch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kgen.families.circuit.parameters import CircuitParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, num_warps_field
from kgen.kit.targets import Target

BATCHES = (1, 8, 64)
# The two widths that a unit's terms are padded to.
NARROW, WIDE = 16, 64
_MOST_VALUES = 32_768  # that a program can keep in its registers

# For each bucket's limit: block_batch, head_batch, block_units, block_slots and group.
_CANDIDATES: dict[object, list[tuple[int, int, int, int, int]]] = {
    1: [(1, 1, 128, 512, 2), (1, 1, 128, 2048, 2), (1, 1, 64, 1024, 2)],
    16: [(2, 2, 128, 512, 2), (2, 2, 128, 1024, 4), (2, 1, 128, 512, 4), (4, 1, 128, 512, 2)],
    None: [(8, 4, 64, 512, 4), (8, 2, 64, 512, 4), (16, 4, 32, 256, 4)],
}


@dataclass(frozen=True)
class CircuitTile:
    block_batch: int = fields.power_of_two("Rows of the batch in a task.", 1, 32)
    head_batch: int = fields.power_of_two("Those of them in the task of a head.", 1, 32)
    block_units: int = fields.power_of_two("FFN units in a task.", WIDE // NARROW, 512)
    block_slots: int = fields.power_of_two("Values of a row in a task that copies.", 64, 4096)
    group: int = fields.power_of_two("Units that are summed before one atomic add.", 1, 16)
    num_warps: int = num_warps_field()


class StepStage(Stage[CircuitTile]):
    name = "step"
    tile_type = CircuitTile
    buckets = (Bucket(1, (1,)), Bucket(16, (8,)), Bucket(None, (64,)))

    def __init__(self, parameters: CircuitParameters) -> None:
        self._head_dim = parameters.head_dim

    def heuristic(self, target: Target, bucket: Bucket) -> CircuitTile:
        if bucket.limit == 1:
            return self._tile(1, 1, 128, 1024, 2)
        # Fewer rows make more tasks, which only a large GPU has room to run at once.
        rows = 2 if bucket.limit and target.multiprocessors >= 128 else 4
        return self._tile(rows, rows, 128, 1024, 4)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[CircuitTile]:
        return (self._tile(*shape) for shape in _CANDIDATES[bucket.limit])

    def _tile(self, rows: int, head_rows: int, units: int, slots: int, group: int) -> CircuitTile:
        """Four warps give each unit and each channel a thread. More would split their sums."""
        return CircuitTile(rows, min(head_rows, 512 // self._head_dim), units, slots, group, 4)

    def pinned(self, tile: CircuitTile, pins: Mapping[str, Any], target: Target) -> CircuitTile:
        tile = replace(tile, **pins)
        fitting = {
            "head_batch": min(tile.head_batch, tile.block_batch),
            "group": min(tile.group, tile.block_units * NARROW // WIDE),
        }
        return replace(tile, **(fitting | dict(pins)))

    def why_invalid(self, tile: CircuitTile, target: Target) -> str | None:
        if tile.head_batch > tile.block_batch:
            return "head_batch is at most block_batch"
        if tile.group > tile.block_units * NARROW // WIDE:
            return f"group is at most block_units / {WIDE // NARROW}"
        if tile.block_batch * max(tile.block_units * NARROW, tile.block_slots) > _MOST_VALUES:
            return f"a task would hold more than {_MOST_VALUES} values"
        return super().why_invalid(tile, target)
