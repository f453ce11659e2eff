"""gemm: A @ B.T with N and K fixed, a norm prologue, a bias and fused epilogues."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.gemm import backward
from kgen.families.gemm.gemv import GemvStage, GemvTile
from kgen.families.gemm.parameters import GemmParameters
from kgen.families.gemm.stage import GemmStage
from kgen.families.gemm.tile import Tile
from kgen.families.gemm.variables import variables
from kgen.kit.family import Family, Stage
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class Gemm(Family[GemmParameters]):
    name = "gemm"
    summary = "A @ B.T, with a norm prologue, a bias and a fused epilogue"
    parameters_type = GemmParameters
    tile_types = (Tile, GemvTile, *backward.TILE_TYPES)
    optional_stages = ("rows", *backward.STAGES)
    template = "gemm/main.py.jinja"
    backward_template = backward.TEMPLATE
    kernel_templates = tuple(
        f"gemm/{name}.py.jinja"
        for name in ("scheduler", "loaders", "panels", "loop", "activation", "epilogues", "kernels")
    )

    def stages(self, parameters: GemmParameters) -> Sequence[Stage[Any]]:
        gemv = [GemvStage(parameters)] * parameters.early_loads
        return [GemmStage(parameters), *gemv, *backward.stages(parameters)]

    def early_pointers(self, parameters: GemmParameters) -> Sequence[str]:
        return [f"b{index}_ptr" for index in range(parameters.most_parts) if parameters.early_loads]

    def signatures(self, parameters: GemmParameters) -> Sequence[Signature]:
        return [parameters.signature]

    def harness(self, parameters: GemmParameters) -> "Harness":
        from kgen.families.gemm.harness import GemmHarness

        return GemmHarness(parameters)

    def name_parts(self, parameters: GemmParameters) -> Mapping[str, str]:
        return {"n": f"n{parameters.n}", "k": f"k{parameters.k}", "dtype": parameters.dtype.short}

    def tuning_key(self, parameters: GemmParameters) -> Mapping[str, Any]:
        """float16 and bfloat16 run equally fast, and only gating changes the main loop."""
        return {
            "n": parameters.n,
            "k": parameters.k,
            "element_bytes": parameters.dtype.itemsize,
            "gated": parameters.gated,
            "batch_invariant": parameters.batch_invariant,
        }

    def template_variables(
        self, parameters: GemmParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        return variables(parameters, tiles["gemm"]) | backward.variables(parameters)


FAMILIES = (Gemm(),)
