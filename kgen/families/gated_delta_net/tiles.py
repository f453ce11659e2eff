"""The tiles of the step, and of the prefill's two main kernels.

Every bucket's limit counts sequences. A prefill is timed at (sequences, tokens in each).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from kgen.families.gated_delta_net.parameters import DeltaNetParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, maxnreg_field, num_warps_field, pdl_field
from kgen.kit.targets import Target

_COMMON = "gated_delta_net/common.py.jinja"
_ENOUGH_HEADS = 96  # to keep most of a GPU busy with one program for each


@dataclass(frozen=True)
class StepTile:
    num_warps: int = num_warps_field()
    pdl: bool = pdl_field()


@dataclass(frozen=True)
class PrepareTile:
    span: int = fields.power_of_two("Neighbouring tokens that one thread convolves.", 1, 16)
    num_warps: int = num_warps_field()
    maxnreg: int = maxnreg_field()
    prefetch: bool = fields.flag("Bring a program's later heads into L2 at its start.")


@dataclass(frozen=True)
class ScanTile:
    block_v: int = fields.power_of_two("Columns of a head's state in a program.", 16, 128)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Chunks that are loaded at once.", 1, 4)


class StepStage(Stage[StepTile]):
    """The first bucket is bound by a program's latency, and the second by the memory."""

    name = "step"
    tile_type = StepTile
    templates = (_COMMON, "recurrent/ring.py.jinja", "gated_delta_net/step.py.jinja")
    buckets = (Bucket(4, (1,)), Bucket(None, (16, 128)))

    def __init__(self, parameters: DeltaNetParameters) -> None:
        self._elements = parameters.key_dim * parameters.value_dim

    def heuristic(self, target: Target, bucket: Bucket) -> StepTile:
        return StepTile(min(max(self._elements // 1024, 1), 4), target.pdl)

    def candidates(self, target: Target, bucket: Bucket) -> list[StepTile]:
        """A thread holds at most 128 elements of the state."""
        return [StepTile(n, target.pdl) for n in (1, 2, 4, 8, 16) if self._elements <= 4096 * n]


class PrepareStage(Stage[PrepareTile]):
    name = "prepare"
    tile_type = PrepareTile
    templates = (_COMMON, "gated_delta_net/convolution.py.jinja", "gated_delta_net/solve.py.jinja")
    buckets = (Bucket(None, ((1, 4096),)),)

    def __init__(self, parameters: DeltaNetParameters) -> None:
        p, self._is_16_bit = parameters, parameters.dtype.itemsize == 2
        # With this span, each of 128 threads loads 16 bytes at a time.
        self._span = max(p.chunk * max(p.key_dim, p.value_dim) * p.dtype.itemsize // 2048, 1)

    def heuristic(self, target: Target, bucket: Bucket) -> PrepareTile:
        """With 168 registers, three programs fit on a multiprocessor."""
        return PrepareTile(self._span, 4, 168 * (target.tma and self._is_16_bit), target.tma)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[PrepareTile]:
        spans = dict.fromkeys((self._span, max(self._span // 2, 1)))
        for span, registers, prefetch in product(spans, (0, 168), (False, True)):
            yield PrepareTile(span, 4, registers, prefetch)


class ScanStage(Stage[ScanTile]):
    """Splitting a head fills the GPU. A program that has a whole one does its gated norm too."""

    name = "scan"
    tile_type = ScanTile
    templates = (_COMMON, "gated_delta_net/fragments.py.jinja", "gated_delta_net/scan.py.jinja")

    def __init__(self, parameters: DeltaNetParameters) -> None:
        self._parameters = parameters
        few = min(max((_ENOUGH_HEADS - 1) // parameters.value_heads, 1), 8)
        self.buckets = (Bucket(few, ((1, 4096),)), Bucket(None, ((16, 512),)))

    def heuristic(self, target: Target, bucket: Bucket) -> ScanTile:
        p = self._parameters
        if p.dtype.itemsize == 4:
            return ScanTile(min(p.value_dim, 2048 // p.key_dim, 32), 4 if p.key_dim < 64 else 8, 1)
        # Hopper's products take 64 rows. Elsewhere that many would spill.
        tile = ScanTile(min(p.value_dim, 64 if target.tma else 32), 4, 3 if bucket.limit else 2)
        while tile.num_stages > 1 and self.why_invalid(tile, target):
            tile = replace(tile, num_stages=tile.num_stages - 1)
        return tile

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[ScanTile]:
        for block_v, stages in product((16, 32, 64, 128), (1, 2, 3, 4)):
            if self._parameters.value_dim <= 4 * block_v:
                yield ScanTile(block_v, max(block_v // 16, 4), stages)

    def why_invalid(self, tile: ScanTile, target: Target) -> str | None:
        p = self._parameters
        if tile.block_v > p.value_dim:
            return f"block_v is at most value_dim, {p.value_dim}"
        # Operands of the tensor cores take one more buffer than values and gates do.
        values = tile.block_v * (2 if tile.block_v == p.value_dim else 1)
        columns = tile.num_stages * 2 * (p.key_dim + p.chunk) + (tile.num_stages - 1) * values
        needed = columns * p.chunk * p.dtype.itemsize + 4096
        if needed > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        return super().why_invalid(tile, target)
