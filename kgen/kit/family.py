"""What a family of kernels gives the renderer and the tuner. Nothing here needs torch.

The half that does need torch (the reference, the cases, the workloads) is in `kgen.kit.harness`.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.dtypes import DType
from kgen.kit.signature import Signature
from kgen.kit.targets import Target

if TYPE_CHECKING:
    from kgen.kit.harness import Harness

# Both are frozen dataclasses of `fields`. Parameters say what is computed; tiles, how fast.
ParametersT = TypeVar("ParametersT")
TileT = TypeVar("TileT")


class Stage(ABC, Generic[TileT]):
    """A part of a call that has its own tile, usually one kernel."""

    name: str
    tile_type: type[TileT]
    buckets: Sequence[Bucket]
    smallest = 1  # the size at which its first bucket starts, if another stage has those below
    axes: tuple[str, ...] = ()  # the signature's axes that its buckets count, if there are several
    templates: Sequence[str] = ()  # whose edits make its tunings stale, if not all the family's
    retired_fields: Sequence[str] = ()  # which a manifest may still pin, to no effect
    backward: bool = False  # it runs in the backward pass, so it is timed with gradients

    @abstractmethod
    def heuristic(self, target: Target, bucket: Bucket) -> TileT:
        """A good tile for a shape that was never tuned."""

    @abstractmethod
    def candidates(self, target: Target, bucket: Bucket) -> Iterable[TileT]:
        """Tiles worth timing. The tuner drops those that `why_invalid` rules out."""

    def offers_cublas(self, target: Target, bucket: Bucket) -> bool:
        """Whether tuning may set the tile's flag `cublas`, which hands its calls to torch."""
        return False

    def pinned(self, tile: TileT, pins: Mapping[str, Any], target: Target) -> TileT:
        """The tile with the user's fields. A stage may change the others to make it fit."""
        return dataclasses.replace(tile, **pins)  # type: ignore[type-var]

    def why_invalid(self, tile: TileT, target: Target) -> str | None:
        """Why the target cannot run this tile, or None if it can."""
        if getattr(tile, "num_warps", 1) > target.max_warps:
            return f"num_warps is at most {target.max_warps}"
        if getattr(tile, "pdl", False) and not target.pdl:
            return "pdl needs sm_90 or later"
        if getattr(tile, "gluon", False) and target.architecture != "sm_90":
            return "gluon needs sm_90"
        if getattr(tile, "prefetch", False) and not target.is_nvidia:
            return "prefetch needs an NVIDIA GPU"
        if (most := getattr(tile, "maxnreg", 0)) and (most < 32 or not target.is_nvidia):
            return "maxnreg needs an NVIDIA GPU, and to be at least 32"
        return None


class OneTile(Stage[TileT]):
    """A stage whose one tile serves every size: `usual`, unless the tuner finds another faster."""

    def __init__(
        self, name: str, usual: TileT, others: Iterable[TileT], timed_at: tuple[int, ...]
    ) -> None:
        self.name, self.tile_type, self.buckets = name, type(usual), (Bucket(None, timed_at),)
        self._usual, self._others = usual, list(others)

    def heuristic(self, target: Target, bucket: Bucket) -> TileT:
        return self._usual

    def candidates(self, target: Target, bucket: Bucket) -> Iterable[TileT]:
        return self._others


class Family(ABC, Generic[ParametersT]):
    name: str
    summary: str
    parameters_type: type[ParametersT]
    tile_types: Sequence[type]  # all that its stages can have
    optional_stages: Sequence[str] = ()  # those that only some of the kernels with one key have
    template: str
    backward_template: str | None = None  # what a file with gradients has after its helpers
    libraries: Sequence[str] = ()  # Python files among the templates, whose functions it may call
    folder: Path | None = None  # where a project's own family was found; its templates are there

    @property
    def kernel_templates(self) -> Sequence[str]:
        """The templates whose edits make a tuning stale."""
        return (self.template,)

    @abstractmethod
    def stages(self, parameters: ParametersT) -> Sequence[Stage[Any]]: ...

    def signatures(self, parameters: ParametersT) -> Sequence[Signature]:
        """The entry points, the main one first. Without any, the template writes its own."""
        return ()

    def early_pointers(self, parameters: ParametersT) -> Sequence[str]:
        """The kernels' arguments that they may load from before `gdc_wait`."""
        return ()

    @abstractmethod
    def harness(self, parameters: ParametersT) -> "Harness":
        """Import torch in here, not at the top of the family's module."""

    @abstractmethod
    def name_parts(self, parameters: ParametersT) -> Mapping[str, str]:
        """Parameters that every default name shows, and how: {"hidden_size": "h4096"}."""

    def template_variables(
        self, parameters: ParametersT, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        """What the template needs beyond the parameters, given each stage's tiles in the file."""
        return {}

    def tuning_key(self, parameters: ParametersT) -> Mapping[str, Any]:
        """The parameters under which this kernel's tunings are stored."""
        declared = fields.fields_of(type(parameters))
        values = fields.values_of(parameters)
        return {name: value for name, value in values.items() if declared[name].affects_speed}

    def default_name(self, parameters: ParametersT) -> str:
        """Like `rmsnorm_h4096_bf16_llama`: different parameters give different names."""
        shown = self.name_parts(parameters)
        others = fields.without_defaults(parameters)
        suffixes = [self._suffix(name, v) for name, v in others.items() if name not in shown]
        return "_".join([self.name, *shown.values(), *suffixes])

    @staticmethod
    def _suffix(name: str, value: object) -> str:
        if isinstance(value, bool):
            return name if value else f"no_{name}"
        if isinstance(value, DType):
            return f"{name.removesuffix('_dtype')}_{value.short}"
        if isinstance(value, str):
            return value
        return name + repr(value).replace("-", "m").replace(".", "p").replace("+", "")


def coerce_field() -> Any:
    """The `coerce` parameter, which means the same in every family that has it."""
    return fields.flag(
        "Convert arguments of another dtype or device instead of refusing them.",
        affects_speed=False,
    )


def backward_field(default: bool = False) -> Any:
    """The `backward` parameter, which means the same in every family that has it."""
    help = "Give `run` gradients through torch's autograd."
    return fields.flag(help, default, affects_speed=False, quiet=True)


def num_warps_field() -> Any:
    return fields.power_of_two("Warps in a program.", 1, 32)


def pdl_field() -> Any:
    return fields.flag("Start while the kernel before is still ending (sm_90 and later).")


def gluon_field() -> Any:
    """The tile's other fields are those of the plain kernel, which takes the remaining calls."""
    return fields.flag("Take the Gluon kernel where the arguments suit it (sm_90).", quiet=True)


def maxnreg_field() -> Any:
    return fields.integer("Most registers in a thread, or 0 for any number.", 0, 255, 0)


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
