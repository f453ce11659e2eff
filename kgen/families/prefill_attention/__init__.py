"""prefill_attention: several new tokens for each sequence, over a paged cache."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.prefill_attention.parameters import PrefillParameters
from kgen.families.prefill_attention.tiles import GLUON_DESIGNS, PrefillStage, Tile
from kgen.kit.family import Family, Stage
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class PrefillAttention(Family[PrefillParameters]):
    name = "prefill_attention"
    summary = "Causal attention of packed new tokens over a paged KV cache"
    parameters_type = PrefillParameters
    tile_types = (Tile,)
    template = "prefill_attention/main.py.jinja"
    kernel_templates = ("prefill_attention/kernel.py.jinja", "prefill_attention/gluon.py.jinja")

    def stages(self, parameters: PrefillParameters) -> Sequence[Stage[Any]]:
        return [PrefillStage(parameters)]

    def signatures(self, parameters: PrefillParameters) -> Sequence[Signature]:
        return [parameters.signature]

    def harness(self, parameters: PrefillParameters) -> "Harness":
        from kgen.families.prefill_attention.harness import PrefillHarness

        return PrefillHarness(parameters, [parameters.signature])

    def name_parts(self, parameters: PrefillParameters) -> Mapping[str, str]:
        return {
            "heads": f"h{parameters.heads}",
            "kv_heads": f"kv{parameters.kv_heads}",
            "head_dim": f"d{parameters.head_dim}",
            "dtype": parameters.dtype.short,
            "page_size": f"ps{parameters.page_size}",
        }

    def template_variables(
        self, parameters: PrefillParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        p = parameters
        return {
            "group": p.group,
            "gluon": any(tile.gluon for tile in tiles["attention"]),
            "design": GLUON_DESIGNS.get(p.head_dim),
            "padded_dim": p.padded_dim,
            "pieces": p.padded_dim // p.value_block,
            "arguments": list(p.signature.arguments),
            "pointers": [f"{name}_ptr" for name in (*p.signature.tensors, "out")],
            "precision": ', input_precision="ieee"' * (p.dtype.itemsize == 4),
            "ragged": p.padded_dim != p.head_dim,
            "and_in_head": " & (column[None, :] < HEAD_DIM)" * (p.padded_dim != p.head_dim),
        }


FAMILIES = (PrefillAttention(),)
