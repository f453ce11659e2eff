"""rmsnorm, fused_add_rmsnorm and layernorm: three families that share one template."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.norm import backward
from kgen.families.norm.backward_tiles import TEMPLATE, BackwardTile
from kgen.families.norm.parameters import (
    FusedAddRmsNormParameters,
    LayerNormParameters,
    NormParameters,
    RmsNormParameters,
)
from kgen.families.norm.tiles import (
    WIDEST_IN_REGISTERS,
    LoopedStage,
    LoopedTile,
    RegisterStage,
    RegisterTile,
)
from kgen.families.norm.variables import variables
from kgen.kit.family import Family, Stage
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class NormFamily(Family[NormParameters]):
    tile_types = (RegisterTile, LoopedTile, BackwardTile)
    optional_stages = ("backward",)
    template = "norm/main.py.jinja"
    backward_template = TEMPLATE
    kernel_templates = tuple(
        f"norm/{name}.py.jinja" for name in ("kernel", "whole", "chunked", "looped")
    )

    def stages(self, parameters: NormParameters) -> Sequence[Stage[Any]]:
        looped = parameters.hidden_size > WIDEST_IN_REGISTERS
        forward = LoopedStage() if looped else RegisterStage(parameters)
        return [forward, *[backward.stage(parameters)] * parameters.backward]

    def signatures(self, parameters: NormParameters) -> Sequence[Signature]:
        return [parameters.signature]

    def harness(self, parameters: NormParameters) -> "Harness":
        from kgen.families.norm.harness import NormHarness

        return NormHarness(parameters)

    def name_parts(self, parameters: NormParameters) -> Mapping[str, str]:
        return {"hidden_size": f"h{parameters.hidden_size}", "dtype": parameters.dtype.short}

    def template_variables(
        self, parameters: NormParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        return variables(parameters, tiles["norm"]) | {"norm": backward.variables(parameters)}


class RmsNorm(NormFamily):
    name = "rmsnorm"
    summary = "x * rsqrt(mean(x^2) + eps) * weight"
    parameters_type = RmsNormParameters


class FusedAddRmsNorm(NormFamily):
    name = "fused_add_rmsnorm"
    summary = "RMSNorm of hidden_states + residual"
    parameters_type = FusedAddRmsNormParameters


class LayerNorm(NormFamily):
    name = "layernorm"
    summary = "(x - mean) * rsqrt(variance + eps) * weight + bias"
    parameters_type = LayerNormParameters


FAMILIES = (RmsNorm(), FusedAddRmsNorm(), LayerNorm())
