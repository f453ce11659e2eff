"""The backward pass of the rotary embedding: its parameter and its stage."""

from dataclasses import dataclass, replace

from kgen.families.rope.parameters import RopeParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.errors import KgenError
from kgen.kit.family import Stage, backward_field, next_power_of_two, num_warps_field
from kgen.kit.signature import Gradients, Signature
from kgen.kit.targets import Target

TEMPLATE = "rope/backward.py.jinja"


@dataclass(frozen=True, kw_only=True)
class DifferentiableRopeParameters(RopeParameters):
    """Decode attention shares all the others, but has no backward pass."""

    backward: bool = backward_field()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backward and self.weightless_norm:
            raise KgenError("backward: is not for a weightless_norm")

    @property
    def gradients(self) -> Gradients:
        """The turn is linear, so only a norm needs the queries and keys again."""
        for_norms = ("q", "k", *self.norm_weights) if self.normalizes else ()
        return Gradients(of=("q", "k", *self.norm_weights), saves=("cos", "sin", *for_norms))

    @property
    def signature(self) -> Signature:
        return replace(super().signature, gradients=self.gradients if self.backward else None)

    @property
    def backward_parameters(self) -> list[str]:
        made = (f"grad_{name}" for name in self.gradients.of)
        return ["grad_q_out", "grad_k_out", *self.gradients.saves, *made]


@dataclass(frozen=True)
class BackwardTile:
    num_warps: int = num_warps_field()
    programs: int = fields.integer("Programs for each multiprocessor.", 1, 16)


class BackwardStage(Stage[BackwardTile]):
    name = "backward"
    tile_type = BackwardTile
    buckets = (Bucket(None, (8192,)),)
    templates = (TEMPLATE,)
    backward = True

    def __init__(self, parameters: RopeParameters) -> None:
        self._elements = next_power_of_two(parameters.heads * parameters.head_dim)

    def heuristic(self, target: Target, bucket: Bucket) -> BackwardTile:
        """One 16-byte load of 16-bit values for each thread, and enough warps to hide its wait."""
        num_warps = min(max(self._elements // 256, 1), 16)
        return BackwardTile(num_warps, min(32 // num_warps, 16))

    def candidates(self, target: Target, bucket: Bucket) -> list[BackwardTile]:
        return [
            BackwardTile(warps, total // warps) for warps in (4, 8, 16) for total in (16, 32, 64)
        ]
