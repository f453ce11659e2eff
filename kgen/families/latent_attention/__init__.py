"""latent_attention: one step of multi-head latent attention, over its compressed cache."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.latent_attention.parameters import LatentParameters
from kgen.families.latent_attention.tiles import LatentStage, Tile
from kgen.kit.family import Family, Stage, next_power_of_two
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class LatentAttention(Family[LatentParameters]):
    name = "latent_attention"
    summary = "Latent attention (MLA) of one new token for each row, contiguous or paged"
    parameters_type = LatentParameters
    tile_types = (Tile,)
    template = "latent_attention/main.py.jinja"
    kernel_templates = tuple(
        f"latent_attention/{n}.py.jinja" for n in ("attention", "gluon", "projections")
    )

    def stages(self, parameters: LatentParameters) -> Sequence[Stage[Any]]:
        return [LatentStage(parameters)]

    def signatures(self, parameters: LatentParameters) -> Sequence[Signature]:
        return [parameters.signature]

    def early_pointers(self, parameters: LatentParameters) -> Sequence[str]:
        weights = ("kv_up", "A", "B") if parameters.lora_rank else ("kv_up",)
        names = (*weights, *parameters.indices, "positions")
        return [f"{name}_ptr" for name in names if parameters.early_loads]

    def harness(self, parameters: LatentParameters) -> "Harness":
        from kgen.families.latent_attention.harness import LatentHarness

        return LatentHarness(parameters, [parameters.signature])

    def name_parts(self, parameters: LatentParameters) -> Mapping[str, str]:
        p = parameters
        paged = {"page_size": f"ps{p.page_size}"} if p.page_size else {}
        sizes = {"heads": f"h{p.heads}", "kv_rank": f"r{p.kv_rank}", "nope_dim": f"n{p.nope_dim}"}
        sizes |= {"rope_dim": f"p{p.rope_dim}", "value_dim": f"v{p.value_dim}"}
        return sizes | {"dtype": p.dtype.short} | paged

    def template_variables(
        self, parameters: LatentParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        p, is_float32 = parameters, parameters.dtype.itemsize == 4
        bounds = {"pages": "len(latent_cache)", "entries": "page_table.shape[1]"}
        read = ("queries", "latent_cache", "rope_cache", *p.indices, "scales")
        return {
            "arguments": list(p.signature.arguments),
            "tensors": list(p.signature.tensors),
            "attention_pointers": [f"{name}_ptr" for name in (*read, "mixtures", "lses")],
            "lora_tensors": ["A", "B"] * bool(p.lora_rank),
            "lora_scalars": ["lora_scale"] * bool(p.lora_rank),
            "gluon": any(tile.gluon for tile in tiles["attention"]),
            "indices": list(p.indices),
            "bounds": bounds if p.page_size else {"capacity": "latent_cache.shape[1]"},
            "block_heads": p.block_heads,
            "padded_nope_dim": max(next_power_of_two(p.nope_dim), 16),
            "precision": ', input_precision="ieee"' * is_float32,
        }


FAMILIES = (LatentAttention(),)
