"""How the logits of a few tokens, and of many, are spread over programs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kgen.families.router.parameters import RouterParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.targets import Target

GEMV_TOKENS = 32


@dataclass(frozen=True)
class GemvTile:
    block_e: int = fields.power_of_two("Experts in a program.", 1, 8)
    num_warps: int = num_warps_field()
    pdl: bool = pdl_field()


@dataclass(frozen=True)
class GemmTile:
    block_m: int = fields.power_of_two("Tokens in a program.", 16, 128)
    block_e: int = fields.power_of_two("Experts in a program.", 16, 128)
    block_k: int = fields.power_of_two("Channels in one step.", 16, 512)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Steps that are loaded at once.", 1, 4)
    pdl: bool = pdl_field()


class GemvStage(Stage[GemvTile]):
    name = "gemv"
    tile_type = GemvTile
    buckets = (Bucket(2, (1,)), Bucket(GEMV_TOKENS, (8, GEMV_TOKENS)))

    def __init__(self, parameters: RouterParameters) -> None:
        self._warps = min(max(next_power_of_two(parameters.hidden_size) // 512, 1), 16)

    def heuristic(self, target: Target, bucket: Bucket) -> GemvTile:
        return GemvTile(1 if bucket == self.buckets[0] else 4, self._warps, target.pdl)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[GemvTile]:
        for experts, warps in product((1, 2, 4), {self._warps, min(2 * self._warps, 16)}):
            yield GemvTile(experts, warps, target.pdl)


class GemmStage(Stage[GemmTile]):
    name = "gemm"
    tile_type = GemmTile
    buckets = (Bucket(512, (GEMV_TOKENS + 1, 256)), Bucket(None, (4096,)))
    smallest = GEMV_TOKENS + 1

    def __init__(self, parameters: RouterParameters) -> None:
        self._parameters = parameters

    def heuristic(self, target: Target, bucket: Bucket) -> GemmTile:
        p = self._parameters
        if p.dtype.itemsize == 4:  # without tensor cores, all operands lie in registers
            return GemmTile(16, 16, 32, 4, 1, target.pdl)
        if bucket == self.buckets[0]:
            return GemmTile(16, 16, 256, 4, 2, target.pdl)
        return GemmTile(64, min(max(next_power_of_two(p.experts), 16), 64), 64, 4, 2, target.pdl)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[GemmTile]:
        usual = self.heuristic(target, bucket)
        for warps, stages in product((4, 8), (2, 3)):
            yield GemmTile(usual.block_m, usual.block_e, usual.block_k, warps, stages, target.pdl)
