"""An executor for sparse transformers whose weights were compiled, not learned."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.circuit.parameters import CircuitParameters
from kgen.families.circuit.signatures import signatures
from kgen.families.circuit.tiles import NARROW, WIDE, CircuitTile, StepStage
from kgen.kit.family import Family, Stage, next_power_of_two
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class Circuit(Family[CircuitParameters]):
    name = "circuit"
    summary = "A bit-exact executor of sparse gated FFNs and state heads"
    parameters_type = CircuitParameters
    tile_types = (CircuitTile,)
    template = "circuit/main.py.jinja"
    kernel_templates = ("circuit/kernel.py.jinja",)

    def stages(self, parameters: CircuitParameters) -> Sequence[Stage[Any]]:
        return [StepStage(parameters)]

    def signatures(self, parameters: CircuitParameters) -> Sequence[Signature]:
        return signatures(parameters)

    def harness(self, parameters: CircuitParameters) -> "Harness":
        from kgen.families.circuit.harness import CircuitHarness

        return CircuitHarness(parameters)

    def name_parts(self, parameters: CircuitParameters) -> Mapping[str, str]:
        return {"hidden_size": f"h{parameters.hidden_size}"}

    def template_variables(
        self, parameters: CircuitParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        return {"padded_lags": next_power_of_two(parameters.lags), "narrow": NARROW, "wide": WIDE}


FAMILIES = (Circuit(),)
