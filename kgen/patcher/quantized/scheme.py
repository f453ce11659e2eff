"""A quantization scheme: what kind of weight a layer has. Nothing here needs torch."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

GROUP_SIZES = (0, 32, 64, 128, 256, 512, 1024)
FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}
FP8_STEP = 128  # columns of an input that share a scale when it is rounded to FP8


@dataclass(frozen=True)
class Scheme:
    """Its fields are parameters of the kernels that read such weights, under the same names."""

    weights: str  # "int4", "int8", "fp8", "mxfp4" or "nvfp4"
    group_size: int  # columns that share a scale, or 0 for a whole row
    scale_rows: int = 1  # rows that share one: more only in FP8 blocks
    zero_points: bool = False  # without them, an integer's zero is the middle of its range
    act_order: bool = False  # the columns are stored in another order than the input's
    fp8_activations: bool = False  # the checkpoint was made to have its inputs rounded too

    @property
    def bits(self) -> int:
        return 4 if self.weights == "int4" or self.is_fp4 else 8

    @property
    def is_integer(self) -> bool:
        return self.weights.startswith("int")

    @property
    def is_fp4(self) -> bool:
        return self.weights in FP4_GROUPS

    @property
    def in_words(self) -> bool:
        """Whether it is packed into int32."""
        return self.weights != "fp8"

    @property
    def has_row_scales(self) -> bool:
        """NVFP4's scale for a whole tensor, which kernels take once for each row."""
        return self.weights == "nvfp4"

    @property
    def parameters(self) -> dict[str, Any]:
        """As in a manifest, which leaves out the defaults."""
        usual = asdict(Scheme("", -1))
        return {name: value for name, value in asdict(self).items() if value != usual[name]}

    def suits_fp8_cores(self, k: int) -> bool:
        """Their sums are promoted and scaled after each step, which so must lie in one group."""
        return self.fp8_activations and k % FP8_STEP == self.group_size % FP8_STEP == 0

    def scales_shape(self, n: int, k: int) -> tuple[int, int]:
        return -(-n // self.scale_rows), -(-k // (self.group_size or k))


def stacked_schemes(
    stored: Mapping[str, Scheme | None], projections: int = 3
) -> tuple[Scheme, Scheme] | None:
    """Those of gate_up and of down that hold every expert's weights exactly, unless all are plain.

    `stored` has each expert's projections in turn, by their paths. The last is down.
    """
    kinds = {
        "plain" if each is None else "integers" if each.is_integer else each.weights.upper(): path
        for path, each in reversed(list(stored.items()))
    }
    if len(kinds) > 1:
        found = " and ".join(f"{path} is {kind}" for kind, path in kinds.items())
        raise ValueError(f"a layer's experts are not all quantized alike: {found}")
    if not (schemes := [each for each in stored.values() if each]):
        return None
    common = Scheme(
        max(schemes, key=lambda each: each.bits).weights,
        group_size=0,
        scale_rows=min(each.scale_rows for each in schemes),
        zero_points=any(each.zero_points for each in schemes),
        fp8_activations=all(each.fp8_activations for each in schemes),
    )
    downs = schemes[projections - 1 :: projections]
    gates_and_ups = [each for index, each in enumerate(schemes, 1) if index % projections]
    # Down needs no order, since the rows of gate_up can be put in its order instead.
    is_ordered = any(each.act_order for each in gates_and_ups)
    return (
        replace(common, group_size=_smallest_group(gates_and_ups), act_order=is_ordered),
        replace(common, group_size=_smallest_group(downs)),
    )


def _smallest_group(schemes: Iterable[Scheme]) -> int:
    return min((each.group_size for each in schemes if each.group_size), default=0)
