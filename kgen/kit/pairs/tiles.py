"""Tile fields, and facts about targets."""

from typing import Any

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.targets import Target


def is_hopper(target: Target) -> bool:
    """Whether the large tiles suit it. Blackwell's tensor memory cannot hold their sums."""
    return target.architecture == "sm_90"


def has_tanh(target: Target, compute_dtype: DType) -> bool:
    return compute_dtype != DType.FLOAT32 and target.is_nvidia


def split_rows(target: Target) -> int:
    """Of a split float32 dot. From 64 on, Blackwell keeps its six sums in scarce tensor memory."""
    return 64 if is_hopper(target) else 32


def why_invalid(tile: Any, target: Target, compute_dtype: DType, shared_memory: int) -> str | None:
    """`shared_memory` is the least that the tile takes. The compiler may add to it."""
    if getattr(tile, "tanh", False) and not has_tanh(target, compute_dtype):
        return "tanh needs an NVIDIA GPU and a 16-bit compute_dtype"
    if shared_memory > target.shared_memory:
        return f"it needs over {shared_memory:,} B of shared memory, of {target.shared_memory:,}"
    return None


def block_pairs_field() -> Any:
    return fields.power_of_two("Pairs of residues in a tile.", 16, 256)


def programs_field() -> Any:
    return fields.integer("Programs for each multiprocessor.", 1, 8)


def num_stages_field() -> Any:
    return fields.integer("Depth of the pipeline of loads.", 1, 6)


def tanh_field() -> Any:
    return fields.flag("Take sigmoids from NVIDIA's approximate tanh instruction.")
