"""How a head's state is spread over programs. Every bucket's limit counts sequences."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from kgen.families.mamba2.parameters import MambaParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, num_warps_field, pdl_field
from kgen.kit.targets import Target


@dataclass(frozen=True)
class StepTile:
    block_p: int = fields.power_of_two("Channels of a head in a program.", 4, 128)
    num_warps: int = num_warps_field()
    pdl: bool = pdl_field()


@dataclass(frozen=True)
class ScanTile:
    block_p: int = fields.power_of_two("Channels of a head in a program.", 16, 128)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Chunks that are loaded at once.", 1, 4)


class StepStage(Stage[StepTile]):
    """The first bucket is bound by a program's latency, and the second by the memory."""

    name = "step"
    tile_type = StepTile
    templates = ("mamba2/step.py.jinja",)
    buckets = (Bucket(4, (1,)), Bucket(None, (16, 128)))

    def __init__(self, parameters: MambaParameters) -> None:
        self._parameters = parameters

    def heuristic(self, target: Target, bucket: Bucket) -> StepTile:
        p, elements = self._parameters, 2048 if bucket.limit else 8192
        return StepTile(min(p.head_dim, elements // p.state_size), 4, target.pdl)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[StepTile]:
        for block_p, warps in product((16, 32, 64), (4, 8)):
            yield StepTile(block_p, warps, target.pdl)

    def why_invalid(self, tile: StepTile, target: Target) -> str | None:
        if tile.block_p > self._parameters.head_dim:
            return f"block_p is at most head_dim, {self._parameters.head_dim}"
        return super().why_invalid(tile, target)


class ScanStage(Stage[ScanTile]):
    """Splitting a head fills the GPU. It is timed at (sequences, tokens in each)."""

    name = "scan"
    tile_type = ScanTile
    templates = ("mamba2/prefill.py.jinja",)
    buckets = (Bucket(1, ((1, 4096),)), Bucket(None, ((16, 512),)))

    def __init__(self, parameters: MambaParameters) -> None:
        self._parameters = parameters

    def heuristic(self, target: Target, bucket: Bucket) -> ScanTile:
        p = self._parameters
        if p.dtype.itemsize == 4:
            return ScanTile(16, 4 if p.state_size < 64 else 8, 1)
        tile = ScanTile(min(p.head_dim, 32 if bucket.limit else 64), 4, 3 if bucket.limit else 2)
        while tile.num_stages > 1 and self.why_invalid(tile, target):
            tile = replace(tile, num_stages=tile.num_stages - 1)
        return replace(tile, block_p=16) if self.why_invalid(tile, target) else tile

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[ScanTile]:
        for block_p, stages in product((16, 32, 64), (2, 3)):
            yield ScanTile(block_p, 4, stages)

    def why_invalid(self, tile: ScanTile, target: Target) -> str | None:
        p = self._parameters
        if tile.block_p > p.head_dim:
            return f"block_p is at most head_dim, {p.head_dim}"
        columns = tile.num_stages * 2 * (p.state_size + tile.block_p)
        columns += p.state_size * tile.block_p // p.chunk  # the state, as an operand
        if (needed := columns * p.chunk * p.dtype.itemsize + 4096) > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        return super().why_invalid(tile, target)
