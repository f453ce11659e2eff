"""The tile of a kernel that convolves some channels of some tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, num_warps_field, pdl_field
from kgen.kit.targets import Target


@dataclass(frozen=True)
class ConvTile:
    block_c: int = fields.power_of_two("Channels in a program.", 16, 512)
    num_warps: int = num_warps_field()
    pdl: bool = pdl_field()


class ConvStage(Stage[ConvTile]):
    """It is timed at (sequences, tokens in each)."""

    name = "conv"
    tile_type = ConvTile
    templates = ("recurrent/convolution.py.jinja",)
    buckets = (Bucket(None, ((1, 4096),)),)

    def __init__(self, chunk: int) -> None:
        self._chunk = chunk

    def heuristic(self, target: Target, bucket: Bucket) -> ConvTile:
        return ConvTile(4096 // self._chunk, 8, target.pdl)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[ConvTile]:
        for elements, warps in product((2048, 4096), (4, 8)):
            yield ConvTile(elements // self._chunk, warps, target.pdl)
