"""The backward pass of the matrix product: its stages, and the names in its template."""

from dataclasses import dataclass
from typing import Any

from kgen.families.gemm.parameters import GemmParameters
from kgen.families.norm import backward as norm
from kgen.families.norm.backward_tiles import BackwardTile
from kgen.families.norm.parameters import RmsNormParameters
from kgen.kit import fields
from kgen.kit.family import OneTile, Stage, num_warps_field
from kgen.kit.formatting import literal

TEMPLATE = "gemm/backward.py.jinja"
STAGES = ("activation", "norm_backward")


@dataclass(frozen=True)
class ActivationTile:
    block: int = fields.power_of_two("Outputs in a program.", 256, 16_384)
    num_warps: int = num_warps_field()


TILE_TYPES = (ActivationTile, BackwardTile)


class ActivationStage(OneTile[ActivationTile]):
    templates = ("gemm/backward_activation.py.jinja",)
    backward = True

    def __init__(self) -> None:
        others = [ActivationTile(block, warps) for block in (1024, 2048, 4096) for warps in (4, 8)]
        super().__init__("activation", ActivationTile(2048, 8), others, timed_at=(8192,))


def stages(p: GemmParameters) -> list[Stage[Any]]:
    found: list[Stage[Any]] = [ActivationStage()] if p.backward and p.activation else []
    return [*found, norm.stage(_prologue(p), STAGES[1])] if p.backward and p.normalizes else found


def variables(p: GemmParameters) -> dict[str, Any]:
    gradients, alpha, scales = p.gradients, literal(p.alpha), p.alpha != 1
    made = (f"grad_{name}" for name in gradients.of)
    rows = "_multiplicand(A, norm_weight)" if p.normalizes else "A.reshape(-1, K.value)"
    # With masks, the verifier can run the norm on a shorter K too.
    names = {"width": "K", "function": "_norm_backward", "table": "NORM_BACKWARD_TILES"}
    return {
        "backward_parameters": ["grad_out", *gradients.saves, *gradients.keeps, *made],
        "multiplicand": rows,
        "alpha_argument": f", {alpha}" * scales,
        "alpha_keywords": f", beta={alpha}, alpha={alpha}" * scales,
        "norm": norm.variables(_prologue(p), **names, always_masks=True),
    }


def _prologue(p: GemmParameters) -> RmsNormParameters:
    form = {"weight_offset": p.weight_offset, "rounding": "llama" if p.rounds_early else "float32"}
    return fields.parse(RmsNormParameters, {"hidden_size": p.k, "dtype": p.dtype, **form})
