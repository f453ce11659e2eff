"""The GPUs that a file can hold tiles for."""

import re
from dataclasses import dataclass, field
from typing import Any

from kgen.kit.errors import unknown


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str | None
    shared_memory: int  # bytes that one program may use
    # Of the GPU that it is named for, to guess tiles by. A file asks the GPU that it runs on.
    multiprocessors: int = field(compare=False)
    warp_size: int = 32
    tma: bool = False  # the Tensor Memory Accelerator, which loads through descriptors
    pdl: bool = False  # programmatic dependent launch
    aliases: tuple[str, ...] = ()

    @property
    def is_nvidia(self) -> bool:
        return str(self.architecture).startswith("sm_")

    @property
    def max_warps(self) -> int:
        return 1024 // self.warp_size


_TMA_AND_PDL: dict[str, Any] = {"tma": True, "pdl": True}
GPUS = (
    Target("a100", "sm_80", 166_912, 108, aliases=("a800", "a30")),
    Target("a10", "sm_86", 101_376, 72, aliases=("a10g", "a40", "a6000", "rtxa6000", "rtx3090")),
    Target("l40s", "sm_89", 101_376, 142, aliases=("l4", "l40", "rtx4090")),
    Target("h100", "sm_90", 232_448, 132, **_TMA_AND_PDL, aliases=("h200", "h800", "h20", "gh200")),
    Target("b200", "sm_100", 232_448, 148, **_TMA_AND_PDL, aliases=("b100", "gb200")),
    Target("b300", "sm_103", 232_448, 148, **_TMA_AND_PDL, aliases=("gb300",)),
    Target("rtx5090", "sm_120", 101_376, 170, **_TMA_AND_PDL, aliases=("rtx5080", "rtxpro6000")),
    Target("gb10", "sm_121", 101_376, 48, **_TMA_AND_PDL, aliases=("dgxspark",)),
    Target("mi300x", "gfx942", 65_536, 304, warp_size=64, aliases=("mi300", "mi325x")),
    Target("mi350x", "gfx950", 163_840, 256, warp_size=64, aliases=("mi350", "mi355x")),
)

# Every file also holds tiles for this one, which asks only for what all of the above have.
PORTABLE = Target(
    "portable",
    architecture=None,
    shared_memory=min(gpu.shared_memory for gpu in GPUS),
    multiprocessors=108,
    warp_size=max(gpu.warp_size for gpu in GPUS),
)


def find(name: object) -> Target:
    """Accept `h100`, `H100`, `NVIDIA H100 80GB HBM3`, `sm90`, `sm_90a` and `h200` alike."""
    text = str(name).lower()
    words = re.split(r"[\s_-]+", text)
    runs = ("".join(words[at : at + length]) for at in range(len(words)) for length in (1, 2, 3))
    spellings = {_squeeze(text), *runs}
    for target in (*GPUS, PORTABLE):
        architecture = _squeeze(target.architecture or target.name)
        if spellings & {target.name, architecture, architecture + "a", *target.aliases}:
            return target
    raise unknown("GPU", name, [target.name for target in (*GPUS, PORTABLE)])


def with_architecture(architecture: str) -> Target | None:
    return next((gpu for gpu in GPUS if gpu.architecture == architecture), None)


def _squeeze(text: str) -> str:
    return re.sub(r"nvidia|geforce|amd|[\s_.-]", "", text)
