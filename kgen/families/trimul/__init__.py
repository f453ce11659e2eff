"""trimul: AlphaFold's triangle multiplicative update."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.trimul import tiles
from kgen.families.trimul.layout import Layout
from kgen.families.trimul.parameters import TriMulParameters
from kgen.families.trimul.signatures import signatures
from kgen.families.trimul.variables import variables
from kgen.kit.family import Family, Stage
from kgen.kit.pairs import backward
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class TriMul(Family[TriMulParameters]):
    name = "trimul"
    summary = "AlphaFold's triangle multiplicative update"
    parameters_type = TriMulParameters
    tile_types = (
        tiles.ResidentFrontTile,
        tiles.ResidentBackTile,
        tiles.StreamedFrontTile,
        tiles.StreamedBackTile,
        tiles.ProductTile,
        *backward.TILE_TYPES,
    )
    optional_stages = ("plane_norm", "gates", *backward.STAGES)
    template = "trimul/main.py.jinja"
    backward_template: str = "trimul/backward.py.jinja"

    def stages(self, parameters: TriMulParameters) -> Sequence[Stage[Any]]:
        p, n = parameters, 512
        if not p.backward:
            return tiles.stages(Layout(p))
        # t is channels-first, so this norm sums across warps and is slower with more of them.
        plane_norm = backward.norm_stage("plane_norm", backward.NormTile(4096, 2, 4, 1), n)
        gates = backward.linear_stage(p, "gates", self.backward_template, n)
        return [*tiles.stages(Layout(p)), *backward.shared_stages(p, n), plane_norm, gates]

    def signatures(self, parameters: TriMulParameters) -> Sequence[Signature]:
        return signatures(parameters)

    def harness(self, parameters: TriMulParameters) -> "Harness":
        from kgen.families.trimul.harness import TriMulHarness

        return TriMulHarness(parameters)

    def name_parts(self, parameters: TriMulParameters) -> Mapping[str, str]:
        p = parameters
        return {"dim": f"d{p.dim}", "hidden_dim": f"h{p.hidden_dim}", "dtype": p.dtype.short}

    def template_variables(
        self, parameters: TriMulParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        return variables(parameters, tiles)


FAMILIES = (TriMul(),)
