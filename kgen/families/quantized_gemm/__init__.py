"""quantized_gemm: the matrix product over packed FP8, FP4, int4 or int8 weights."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.quantized_gemm import formats
from kgen.families.quantized_gemm.gemv import GemvStage, GemvTile
from kgen.families.quantized_gemm.parameters import QuantizedParameters
from kgen.families.quantized_gemm.tiles import Tile, TileStage
from kgen.families.quantized_gemm.variables import variables, weight_pointers
from kgen.kit.family import Family, Stage
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class QuantizedGemm(Family[QuantizedParameters]):
    name = "quantized_gemm"
    summary = "gemm over packed FP8, FP4, int4 or int8 weights"
    parameters_type = QuantizedParameters
    tile_types = (Tile, GemvTile)
    template = "quantized_gemm/main.py.jinja"
    libraries = (*formats.LIBRARIES, "quantized/rounding.py")
    optional_stages = ("row",)

    def stages(self, parameters: QuantizedParameters) -> Sequence[Stage[Any]]:
        return [TileStage(parameters), *[GemvStage(parameters)] * parameters.has_gemv]

    def early_pointers(self, parameters: QuantizedParameters) -> Sequence[str]:
        groups = weight_pointers(parameters).values() if parameters.early_loads else ()
        return [pointer for group in groups for pointer in group]

    def signatures(self, parameters: QuantizedParameters) -> Sequence[Signature]:
        return [parameters.signature]

    def harness(self, parameters: QuantizedParameters) -> "Harness":
        from kgen.families.quantized_gemm.harness import QuantizedHarness

        return QuantizedHarness(parameters)

    def name_parts(self, parameters: QuantizedParameters) -> Mapping[str, str]:
        p = parameters
        parts = {"n": f"n{p.n}", "k": f"k{p.k}", "weights": p.weights}
        parts |= {"group_size": f"g{p.group_size}"}
        parts |= {"scale_rows": f"r{p.scale_rows}"} if p.scale_rows > 1 else {}
        parts |= {"fp8_activations": "a8"} if p.fp8_activations else {}
        return parts | {"dtype": p.dtype.short}

    def tuning_key(self, parameters: QuantizedParameters) -> Mapping[str, Any]:
        """What changes the main loop much. Zero points and the size of a group change it little."""
        p = parameters
        form = {"weights": p.weights, "fp8_activations": p.fp8_activations}
        form |= {"fp8_output": p.fp8_output}
        return {"n": p.n, "k": p.k, "gated": p.gated, **form}

    def template_variables(
        self, parameters: QuantizedParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        return variables(parameters, tiles["gemm"])


FAMILIES = (QuantizedGemm(),)
