"""What the backward passes of a Pairformer's modules share: their gradients and their stages."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product, starmap
from typing import Any, Generic, TypeVar

from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError
from kgen.kit.family import OneTile, Stage, num_warps_field
from kgen.kit.pairs.packing import Parameters
from kgen.kit.pairs.tiles import is_hopper, num_stages_field, programs_field, why_invalid
from kgen.kit.signature import Gradients
from kgen.kit.targets import Target

TileT = TypeVar("TileT")


@dataclass(frozen=True)
class NormTile:
    block: int = fields.power_of_two("Values in a tile of whole rows.", 2048, 16_384)
    programs: int = programs_field()
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()


@dataclass(frozen=True)
class LinearTile:
    block_pairs: int = fields.power_of_two("Pairs in a program.", 16, 256)
    block_channels: int = fields.power_of_two("Channels of a layer's result in a program.", 16, 128)
    block_depth: int = fields.power_of_two("Channels of its input in one dot.", 16, 128)
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()


@dataclass(frozen=True)
class MatmulTile:
    block_side: int = fields.power_of_two("Rows and columns of a product in a program.", 16, 128)
    block_depth: int = fields.power_of_two("Terms of its sums in one dot.", 16, 128)
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()


TILE_TYPES = (NormTile, LinearTile, MatmulTile)
STAGES = ("norm", "matmul")


@dataclass(frozen=True)
class Choices(Generic[TileT]):
    portable: TileT
    on_hopper: TileT
    others: Iterable[TileT]  # for the tuner


class BackwardStage(OneTile[TileT]):
    backward = True

    def __init__(self, name: str, template: str, tiles: Choices[TileT], timed_at: int) -> None:
        super().__init__(name, tiles.portable, tiles.others, (timed_at,))
        self.templates, self._on_hopper = (template,), tiles.on_hopper

    def heuristic(self, target: Target, bucket: Bucket) -> TileT:
        return self._on_hopper if is_hopper(target) else super().heuristic(target, bucket)

    def why_invalid(self, tile: TileT, target: Target) -> str | None:
        return why_invalid(tile, target, DType.FLOAT32, 0) or super().why_invalid(tile, target)


def check_backward(p: Parameters) -> None:
    if p.backward and p.compute_dtype == DType.FLOAT16:
        raise KgenError("backward: gradients need the range of a bfloat16 or float32 compute_dtype")


def gradients(p: Parameters, keeps: tuple[str, ...] = ()) -> Gradients | None:
    found = Gradients(of=("x", "weights"), saves=("x", "mask", "weights"), keeps=keeps)
    return found if p.backward else None


def norm_stage(name: str, on_hopper: NormTile, timed_at: int) -> Stage[Any]:
    others = starmap(NormTile, product((4096, 8192), (2, 4), (4, 8), (1, 2, 3)))
    tiles = Choices(NormTile(4096, 2, 8, 1), on_hopper, others)
    return BackwardStage(name, "backward/pairs/norm.py.jinja", tiles, timed_at)


def shared_stages(p: Parameters, timed_at: int) -> list[Stage[Any]]:
    stages = [norm_stage("norm", NormTile(4096, 2, 8, 3), timed_at)]
    if p.compute_dtype == DType.FLOAT32:
        usual = MatmulTile(64, 32 if p.split_products else 16, 4, 2)
        others = [MatmulTile(side, d, side // 16, 3) for side, d in product((64, 128), (16, 32))]
        products = Choices(usual, usual, others)
        template = "backward/pairs/products.py.jinja"
        stages.append(BackwardStage("matmul", template, products, timed_at))
    return stages


def linear_stage(p: Parameters, name: str, template: str, timed_at: int) -> Stage[Any]:
    """For a kernel that computes linear layers again, and differentiates what follows them."""
    if p.compute_dtype == DType.FLOAT32:
        portable = on_hopper = LinearTile(64, 32, 16, 4, 2)
    else:
        portable, on_hopper = LinearTile(64, 64, 64, 4, 2), LinearTile(64, 64, 128, 4, 1)
    depth, shapes = on_hopper.block_depth, product((64, 128), (32, 64, 128), (1, 2))
    others = [LinearTile(rows, width, depth, rows // 16, n) for rows, width, n in shapes]
    return BackwardStage(name, template, Choices(portable, on_hopper, others), timed_at)
