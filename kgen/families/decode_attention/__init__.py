"""decode_attention: one new token for each row, over a contiguous or a paged cache."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.decode_attention.parameters import AttentionParameters
from kgen.families.decode_attention.tiles import AttentionStage, TableStage, TableTile, Tile
from kgen.families.decode_attention.variables import variables
from kgen.kit.family import Family, Stage
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness


class DecodeAttention(Family[AttentionParameters]):
    name = "decode_attention"
    summary = "Attention of one new token for each row, over a contiguous or paged KV cache"
    parameters_type = AttentionParameters
    tile_types = (Tile, TableTile)
    template = "decode_attention/main.py.jinja"
    kernel_templates = ("decode_attention/cache.py.jinja", "decode_attention/kernels.py.jinja")

    def stages(self, parameters: AttentionParameters) -> Sequence[Stage[Any]]:
        return [(TableStage if parameters.page_table else AttentionStage)(parameters)]

    def signatures(self, parameters: AttentionParameters) -> Sequence[Signature]:
        return [parameters.signature]

    def early_pointers(self, parameters: AttentionParameters) -> Sequence[str]:
        names = ("k_cache", "v_cache", *parameters.indices, "positions")
        return [f"{name}_ptr" for name in names if parameters.early_loads]

    def harness(self, parameters: AttentionParameters) -> "Harness":
        from kgen.families.decode_attention.drafts import DraftsHarness
        from kgen.families.decode_attention.harness import AttentionHarness

        kind = DraftsHarness if parameters.drafts else AttentionHarness
        return kind(parameters, [parameters.signature])

    def name_parts(self, parameters: AttentionParameters) -> Mapping[str, str]:
        paged = {"page_size": f"ps{parameters.page_size}"} if parameters.paged else {}
        # Or the name would not fit a line.
        short = {"weightless_norm": "nw", "gates_last": "gl", "k_eq_v": "kv", "v_norm": "vn"}
        return (
            parameters.name_parts
            | paged
            | {n: t for n, t in short.items() if getattr(parameters, n)}
        )

    def template_variables(
        self, parameters: AttentionParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        return variables(parameters)


FAMILIES = (DecodeAttention(),)
