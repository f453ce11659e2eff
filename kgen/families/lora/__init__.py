"""lora: low-rank adapters on the results of linear layers that share their input."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.lora.parameters import LoraParameters
from kgen.families.lora.tiles import LoraStage, Tile
from kgen.kit.family import Family, Stage
from kgen.kit.formatting import tuple_of
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class Lora(Family[LoraParameters]):
    name = "lora"
    summary = "Low-rank adapters on linear layers of one input, with their norm and gating"
    parameters_type = LoraParameters
    tile_types = (Tile,)
    template = "lora/main.py.jinja"
    kernel_templates = ("lora/kernels.py.jinja",)

    def stages(self, parameters: LoraParameters) -> Sequence[Stage[Any]]:
        return [LoraStage(parameters)]

    def signatures(self, parameters: LoraParameters) -> Sequence[Signature]:
        return [parameters.signature]

    def harness(self, parameters: LoraParameters) -> "Harness":
        from kgen.families.lora.harness import LoraHarness

        return LoraHarness(parameters, [parameters.signature])

    def name_parts(self, parameters: LoraParameters) -> Mapping[str, str]:
        return {
            "k": f"k{parameters.k}",
            "rank": f"r{parameters.rank}",
            "dtype": parameters.dtype.short,
        }

    def template_variables(
        self, parameters: LoraParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        p, numbers = parameters, range(parameters.adapters)

        def each(name: str) -> list[str]:
            return [f"{name}{index}" for index in numbers]

        def pointers(*names: str) -> list[str]:
            return [f"{name}_ptr" for name in names]

        workspace, out = ["sums", *["squares"] * p.normalizes], ["out"] * bool(p.activation)
        inputs = ["x", *each("A"), *["norm_weight"] * p.normalizes]
        sizes = [name for pair in zip(each("n"), each("stride"), strict=True) for name in pair]
        return {
            "numbers": numbers,
            "names": lambda name, suffix="": ", ".join(one + suffix for one in each(name)),
            "layers": f"{p.adapters} linear layers of one input" if p.adapters > 1 else "a layer",
            "activation": p.activation,
            "normalizes": p.normalizes,
            "padded_rank": p.padded_rank,
            "arguments": [*p.signature.arguments, *out],
            "workspace": workspace,
            "workspace_pointers": tuple_of(pointers(*workspace)),
            "shrink_parameters": [*pointers(*inputs, *workspace), "rows"],
            "expand_parameters": [
                *pointers(*workspace, *each("B"), *each("y"), *out),
                *(*sizes, *each("scale"), "rows"),
            ],
            "precision": ', input_precision="ieee"' * (p.dtype.itemsize == 4),
        }


FAMILIES = (Lora(),)
