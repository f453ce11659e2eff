"""short_conv: LFM2's gated short convolution, between its projections."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.short_conv.parameters import ShortConvParameters
from kgen.kit.family import Family, Stage
from kgen.kit.recurrent.tiles import ConvStage, ConvTile
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class ShortConv(Family[ShortConvParameters]):
    name = "short_conv"
    summary = "A short causal convolution between two gates: decode step and prefill"
    parameters_type = ShortConvParameters
    tile_types = (ConvTile,)
    template = "short_conv/main.py.jinja"

    def stages(self, parameters: ShortConvParameters) -> Sequence[Stage[Any]]:
        return [ConvStage(parameters.chunk)]

    def signatures(self, parameters: ShortConvParameters) -> Sequence[Signature]:
        return [parameters.step, parameters.prefill]

    def early_pointers(self, parameters: ShortConvParameters) -> Sequence[str]:
        names = [name for name in parameters.step.tensors if name != "x"]
        return [f"{name}_ptr" for name in names if parameters.early_loads]

    def harness(self, parameters: ShortConvParameters) -> "Harness":
        from kgen.families.short_conv.harness import ShortConvHarness

        return ShortConvHarness(parameters, self.signatures(parameters))

    def name_parts(self, parameters: ShortConvParameters) -> Mapping[str, str]:
        return {"channels": f"c{parameters.channels}", "dtype": parameters.dtype.short}

    def template_variables(
        self, parameters: ShortConvParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        return {
            "chunk": parameters.chunk,
            "has_state": False,
            "step_tensors": [*parameters.step.tensors, "y"],
            "prefill_tensors": [*parameters.prefill.tensors, "y"],
        }


FAMILIES = (ShortConv(),)
