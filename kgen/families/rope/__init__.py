"""rope: the rotary position embedding of queries and keys, after an optional RMSNorm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kgen.families.rope import backward
from kgen.families.rope.backward import DifferentiableRopeParameters
from kgen.families.rope.parameters import RopeParameters
from kgen.kit.buckets import Bucket
from kgen.kit.family import Family, Stage, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.signature import Signature
from kgen.kit.targets import Target

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


@dataclass(frozen=True)
class Tile:
    num_warps: int = num_warps_field()
    pdl: bool = pdl_field()


class RopeStage(Stage[Tile]):
    """A program takes all the heads of one token."""

    name = "rope"
    tile_type = Tile
    buckets = (Bucket(None, (16, 2048)),)

    def __init__(self, parameters: RopeParameters) -> None:
        self._elements = next_power_of_two(parameters.heads * parameters.head_dim)

    def heuristic(self, target: Target, bucket: Bucket) -> Tile:
        return Tile(min(max(self._elements // 512, 1), 16), target.pdl)

    def candidates(self, target: Target, bucket: Bucket) -> list[Tile]:
        return [Tile(warps, target.pdl) for warps in (2, 4, 8, 16)]


class Rope(Family[DifferentiableRopeParameters]):
    name = "rope"
    summary = "Rotary position embedding of queries and keys, with their RMSNorm"
    parameters_type = DifferentiableRopeParameters
    tile_types = (Tile, backward.BackwardTile)
    optional_stages = ("backward",)
    template = "rope/main.py.jinja"
    kernel_templates = (template, "rope/heads.py.jinja")
    backward_template = backward.TEMPLATE

    def stages(self, parameters: DifferentiableRopeParameters) -> Sequence[Stage[Any]]:
        return [RopeStage(parameters), *[backward.BackwardStage(parameters)] * parameters.backward]

    def signatures(self, parameters: DifferentiableRopeParameters) -> Sequence[Signature]:
        return [parameters.signature]

    def harness(self, parameters: DifferentiableRopeParameters) -> "Harness":
        from kgen.families.rope.harness import RopeHarness

        return RopeHarness(parameters, [parameters.signature])

    def name_parts(self, parameters: DifferentiableRopeParameters) -> Mapping[str, str]:
        return parameters.name_parts

    def template_variables(
        self, parameters: DifferentiableRopeParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        tensors = [*parameters.signature.tensors, *parameters.signature.results]
        names = {"tensors": tensors, "backward_parameters": parameters.backward_parameters}
        return parameters.variables | names


FAMILIES = (Rope(),)
