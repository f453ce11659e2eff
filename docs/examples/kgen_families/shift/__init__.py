"""The shift family: what a user can ask for, and which tiles the tuner may try.

Rendering imports this file, so it should not import torch or triton.
"""

from dataclasses import dataclass

from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.dtypes import DType
from kgen.kit.family import Family, Stage, next_power_of_two, num_warps_field


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """What is computed. Each field is a key of the manifest and a variable in the template."""

    width: int = fields.integer("Elements in a row.", 1, 16_384)
    dtype: DType = fields.dtype("Of the input and the output.", DType.BFLOAT16)


@dataclass(frozen=True)
class Tile:
    """How fast it is computed. A field like `block` reaches the kernel as a constexpr `BLOCK`."""

    num_warps: int = num_warps_field()


class RowStage(Stage):
    name = "rows"
    tile_type = Tile
    buckets = (Bucket(limit=None, sizes=(64, 4096)),)  # one tile, timed at these numbers of rows

    def heuristic(self, target, bucket):
        return Tile(num_warps=4)

    def candidates(self, target, bucket):
        return [Tile(num_warps) for num_warps in (1, 2, 4, 8, 16)]


class Shift(Family):
    name = "shift"
    summary = "Each row minus its largest element"
    parameters_type = Parameters
    tile_types = (Tile,)
    template = "shift.py.jinja"

    def stages(self, parameters):
        return [RowStage()]

    def name_parts(self, parameters):
        return {"width": f"w{parameters.width}", "dtype": parameters.dtype.short}

    def template_variables(self, parameters, tiles):
        return {"padded_width": next_power_of_two(parameters.width)}

    def harness(self, parameters):
        from .harness import ShiftHarness

        return ShiftHarness(parameters)


FAMILIES = (Shift(),)
