"""triangle_attention: AlphaFold's attention along the rows or the columns of the pairs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.triangle_attention import backward, tiles
from kgen.families.triangle_attention.parameters import TriangleAttentionParameters
from kgen.families.triangle_attention.signatures import signatures
from kgen.families.triangle_attention.variables import variables
from kgen.kit.family import Family, Stage
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class TriangleAttention(Family[TriangleAttentionParameters]):
    name = "triangle_attention"
    summary = "AlphaFold's triangle attention: the whole module, and its core"
    parameters_type = TriangleAttentionParameters
    tile_types = (tiles.FrontTile, tiles.CoreTile, tiles.BackTile, *backward.TILE_TYPES)
    optional_stages = backward.STAGES
    template = "triangle_attention/main.py.jinja"
    backward_template = "triangle_attention/backward.py.jinja"

    def stages(self, parameters: TriangleAttentionParameters) -> Sequence[Stage[Any]]:
        p = parameters
        return [tiles.Front(p), tiles.Core(p), tiles.Back(p), *backward.stages(p)]

    def signatures(self, parameters: TriangleAttentionParameters) -> Sequence[Signature]:
        return signatures(parameters)

    def harness(self, parameters: TriangleAttentionParameters) -> "Harness":
        from kgen.families.triangle_attention.harness import TriangleAttentionHarness

        return TriangleAttentionHarness(parameters, signatures(parameters))

    def name_parts(self, parameters: TriangleAttentionParameters) -> Mapping[str, str]:
        p = parameters
        heads = {"heads": f"h{p.heads}", "head_dim": f"c{p.head_dim}"}
        return {"dim": f"d{p.dim}", **heads, "dtype": p.dtype.short}

    def template_variables(
        self, parameters: TriangleAttentionParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        any_tanh = any(tile.tanh for tile in tiles["back"])
        return variables(parameters, any_tanh) | backward.variables(parameters)


FAMILIES = (TriangleAttention(),)
