"""gated_delta_net: the linear attention of Qwen3.5 and Qwen3-Next, between its projections."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.gated_delta_net import tiles
from kgen.families.gated_delta_net.parameters import DeltaNetParameters
from kgen.kit.dtypes import DType
from kgen.kit.family import Family, Stage
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class GatedDeltaNet(Family[DeltaNetParameters]):
    name = "gated_delta_net"
    summary = "A gated delta net's convolution, delta rule and gated norm: decode step and prefill"
    parameters_type = DeltaNetParameters
    tile_types = (tiles.StepTile, tiles.PrepareTile, tiles.ScanTile)
    template = "gated_delta_net/main.py.jinja"

    def stages(self, parameters: DeltaNetParameters) -> Sequence[Stage[Any]]:
        return [kind(parameters) for kind in (tiles.StepStage, tiles.PrepareStage, tiles.ScanStage)]

    def signatures(self, parameters: DeltaNetParameters) -> Sequence[Signature]:
        return [parameters.step, parameters.prefill, *[parameters.steps] * parameters.drafts]

    def early_pointers(self, parameters: DeltaNetParameters) -> Sequence[str]:
        names = [name for name in parameters.step.tensors if name != "x"]
        return [f"{name}_ptr" for name in names if parameters.early_loads]

    def harness(self, parameters: DeltaNetParameters) -> "Harness":
        from kgen.families.gated_delta_net.harness import DeltaNetHarness

        return DeltaNetHarness(parameters, self.signatures(parameters))

    def name_parts(self, parameters: DeltaNetParameters) -> Mapping[str, str]:
        return {
            "key_heads": f"k{parameters.key_heads}",
            "value_heads": f"v{parameters.value_heads}",
            "dtype": parameters.dtype.short,
        }

    def template_variables(
        self, parameters: DeltaNetParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        p, is_float32 = parameters, parameters.dtype.itemsize == 4
        return {
            "group": p.group,
            "channels": p.channels,
            "width": p.width,
            "chunk": p.chunk,
            "levels": p.chunk.bit_length() - 1,
            "is_float32": is_float32,
            "is_float16": p.dtype is DType.FLOAT16,
            "precision": ', input_precision="ieee"' * is_float32,
            "narrowed": ".to(tl.float32)" * is_float32,
            "step_tensors": [*p.step.tensors, "y"],
            "prefill_tensors": [*p.prefill.tensors, "y"],
            "any_prefetch": any(tile.prefetch for tile in tiles["prepare"]),
            "any_split": any(tile.block_v < p.value_dim for tile in tiles["scan"]),
        }


FAMILIES = (GatedDeltaNet(),)
