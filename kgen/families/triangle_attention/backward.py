"""The backward pass of triangle attention: its stages, and the numbers in its template."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from kgen.families.triangle_attention.parameters import MOST_KEYS, TriangleAttentionParameters
from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.family import Stage, maxnreg_field, num_warps_field
from kgen.kit.pairs import backward
from kgen.kit.pairs.tiles import num_stages_field

_TIMED_AT = 512
_TEMPLATES = {"gate": "gate", "queries": "core", "keys": "core", "bias": "core"}


@dataclass(frozen=True)
class LogitsTile:
    block_queries: int = fields.power_of_two("Queries in a block of logits.", 16, MOST_KEYS)
    block_keys: int = fields.power_of_two("Keys in a block of logits.", 16, MOST_KEYS)
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()
    maxnreg: int = maxnreg_field()


_NARROW_ON_HOPPER = {
    "gate": LogitsTile(64, 32, 4, 3, maxnreg=128),
    "queries": LogitsTile(128, 32, 4, 3),
    "keys": LogitsTile(32, 128, 4, 3),
    "bias": LogitsTile(64, 64, 4, 3),
}
TILE_TYPES = (LogitsTile, *backward.TILE_TYPES)
STAGES = (*_TEMPLATES, *backward.STAGES)


def stages(p: TriangleAttentionParameters) -> list[Stage[Any]]:
    if not p.backward:
        return []
    is_narrow = p.padded_head <= 32 and p.compute_dtype != DType.FLOAT32
    if p.compute_dtype == DType.FLOAT32:
        usual = LogitsTile(32, 32, 4, 1)
    else:
        usual = LogitsTile(64, 64, 4, 3) if is_narrow else LogitsTile(64, 32, 4, 2)
    shapes = ((64, 32, 4), (32, 64, 4), (64, 64, 4), (128, 32, 4), (32, 128, 4), (128, 64, 8))
    others = [LogitsTile(*shape, stages) for shape, stages in product(shapes, (2, 3))]
    own = []
    for name, part in _TEMPLATES.items():
        template = f"triangle_attention/backward_{part}.py.jinja"
        on_hopper = _NARROW_ON_HOPPER[name] if is_narrow else usual
        tiles = backward.Choices(usual, on_hopper, others)
        own.append(backward.BackwardStage(name, template, tiles, _TIMED_AT))
    return [*backward.shared_stages(p, _TIMED_AT), *own]


def variables(p: TriangleAttentionParameters) -> dict[str, Any]:
    return {
        "group_lines": 16,
        "gate_depth": 64 // p.compute_dtype.itemsize,
        "splits": p.compute_dtype == DType.FLOAT32 and p.split_products,
    }
