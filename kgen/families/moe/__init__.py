"""moe: routing, the chosen experts' MLPs, and their weighted sum."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.moe.parameters import PROJECTIONS, MoeParameters
from kgen.families.moe.tiles import GemvStage, GemvTile, GroupedStage, GroupedTile
from kgen.families.moe.variables import variables
from kgen.families.quantized_gemm import formats
from kgen.kit.family import Family, Stage
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class Moe(Family[MoeParameters]):
    name = "moe"
    summary = "A mixture of experts: top-k routing, the chosen MLPs and their weighted sum"
    parameters_type = MoeParameters
    tile_types = (GroupedTile, GemvTile)
    template = "moe/main.py.jinja"
    libraries = formats.LIBRARIES
    optional_stages = ("few_gate_up", "few_down")

    def stages(self, parameters: MoeParameters) -> Sequence[Stage[Any]]:
        kinds = (GroupedStage, GemvStage) if parameters.gemv_tokens else (GroupedStage,)
        return [kind(parameters, name) for kind in kinds for name in PROJECTIONS]

    def signatures(self, parameters: MoeParameters) -> Sequence[Signature]:
        return [parameters.signature]

    def early_pointers(self, parameters: MoeParameters) -> Sequence[str]:
        """Only `gemv_down_kernel` does that. The kernel before it lets it start late enough."""
        return ("settled_ptr", *variables(parameters)["pointers"]["down"])

    def harness(self, parameters: MoeParameters) -> "Harness":
        from kgen.families.moe.harness import MoeHarness

        return MoeHarness(parameters)

    def name_parts(self, parameters: MoeParameters) -> Mapping[str, str]:
        p = parameters
        return {
            "hidden_size": f"h{p.hidden_size}",
            "intermediate_size": f"i{p.intermediate_size}",
            "experts": f"e{p.experts}",
            "top_k": f"top{p.top_k}",
            "dtype": p.dtype.short,
            **({"group_size": f"g{p.group_size}"} if p.scheme and p.scheme.is_fp4 else {}),
        }

    def template_variables(
        self, parameters: MoeParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        gluon = any(tile.gluon for name in PROJECTIONS for tile in tiles[name])
        return variables(parameters) | {"gluon": gluon}


FAMILIES = (Moe(),)
