"""mamba2: the state-space mixer of Nemotron-H and Granite's hybrids, between its projections."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.mamba2.parameters import MambaParameters
from kgen.families.mamba2.tiles import ScanStage, ScanTile, StepStage, StepTile
from kgen.kit import fields
from kgen.kit.family import Family, Stage, next_power_of_two
from kgen.kit.recurrent.tiles import ConvStage, ConvTile
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class Mamba2(Family[MambaParameters]):
    name = "mamba2"
    summary = "Mamba-2's convolution, selective scan and gated norm: decode step and prefill"
    parameters_type = MambaParameters
    tile_types = (StepTile, ConvTile, ScanTile)
    template = "mamba2/main.py.jinja"

    def stages(self, parameters: MambaParameters) -> Sequence[Stage[Any]]:
        return [StepStage(parameters), ConvStage(parameters.chunk), ScanStage(parameters)]

    def signatures(self, parameters: MambaParameters) -> Sequence[Signature]:
        return [parameters.step, parameters.prefill]

    def early_pointers(self, parameters: MambaParameters) -> Sequence[str]:
        names = [name for name in parameters.step.tensors if name != "x"]
        return [f"{name}_ptr" for name in names if parameters.early_loads]

    def harness(self, parameters: MambaParameters) -> "Harness":
        from kgen.families.mamba2.harness import MambaHarness

        return MambaHarness(parameters, self.signatures(parameters))

    def name_parts(self, parameters: MambaParameters) -> Mapping[str, str]:
        chosen = fields.without_defaults(parameters)
        parts = {"heads": f"h{parameters.heads}", "dtype": parameters.dtype.short}
        short = {"head_dim": "d", "state_size": "n"}  # or the name would not fit a line
        return parts | {n: f"{tag}{chosen[n]}" for n, tag in short.items() if n in chosen}

    def template_variables(
        self, parameters: MambaParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        p, padded = parameters, next_power_of_two(parameters.norm_width)
        return {
            "inner": p.inner,
            "channels": p.channels,
            "width": p.sizes["WIDTH"],
            "chunk": p.chunk,
            "has_state": True,
            "norm_width": p.norm_width,
            "padded_norm_width": padded,
            "norm_warps": min(max(padded // 512, 1), 16),
            "precision": ', input_precision="ieee"' * (p.dtype.itemsize == 4),
            "step_tensors": list(p.step.tensors),
            "prefill_arguments": list(p.prefill.arguments),
            "conv_weights": ["conv_weight", *["conv_bias"] * p.conv_bias],
        }


FAMILIES = (Mamba2(),)
