"""transition: a norm, a wide activation and a projection back, in one kernel."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.transition.parameters import TransitionParameters
from kgen.families.transition.tiles import GatedTile, Tile, TransitionStage
from kgen.kit.family import Family, Stage
from kgen.kit.pairs import backward, packing
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class Transition(Family[TransitionParameters]):
    name = "transition"
    summary = "A Pairformer's transition: norm, SwiGLU or ReLU, and the projection back"
    parameters_type = TransitionParameters
    tile_types = (Tile, GatedTile, *backward.TILE_TYPES)
    optional_stages = ("activation", *backward.STAGES)
    template = "transition/main.py.jinja"
    backward_template: str = "transition/backward.py.jinja"

    def stages(self, parameters: TransitionParameters) -> Sequence[Stage[Any]]:
        p, rows = parameters, 512**2
        if not p.backward:
            return [TransitionStage(p)]
        activation = backward.linear_stage(p, "activation", self.backward_template, rows)
        return [TransitionStage(p), *backward.shared_stages(p, rows), activation]

    def signatures(self, parameters: TransitionParameters) -> Sequence[Signature]:
        return parameters.signatures

    def harness(self, parameters: TransitionParameters) -> "Harness":
        from kgen.families.transition.harness import TransitionHarness

        return TransitionHarness(parameters, parameters.signatures)

    def name_parts(self, parameters: TransitionParameters) -> Mapping[str, str]:
        p = parameters
        return {"dim": f"d{p.dim}", "hidden_dim": f"h{p.hidden_dim}", "dtype": p.dtype.short}

    def template_variables(
        self, parameters: TransitionParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        p, shared = parameters, packing.variables(parameters)
        return {
            **shared,
            "gated": p.gated,
            "any_tanh": any(getattr(tile, "tanh", False) for tile in tiles[TransitionStage.name]),
            "tanh_parameter": ", TANH: tl.constexpr" * p.gated,
            "tanh_argument": ", TANH" * p.gated,
            "first_rows": "up and half of gate" if p.gated else "up",
            "layers": ["up", "gate"] if p.gated else ["up"],
            "down_at": p.down_at,
            "down_bias_at": p.down_bias_at,
            "pack_grid": (p.padded_hidden // packing.PACK_ROWS, 1, 1),
            "up": packing.pointers(p, "up"),
            "gate": packing.pointers(p, "gate"),
            "in_y": "(row < rows) & (column < DIM)" if shared["ragged_norms"] else "row < rows",
        }


FAMILIES = (Transition(),)
