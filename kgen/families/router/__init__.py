"""router: the norm before a mixture of experts, its logits, and each token's choice."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgen.families.router.parameters import RouterParameters
from kgen.families.router.tiles import GEMV_TOKENS, GemmStage, GemmTile, GemvStage, GemvTile
from kgen.kit import fields
from kgen.kit.family import Family, Stage, next_power_of_two
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness

# In a file's name, which has to fit a line.
_TAGS = {"input_scales": "is", "round_logits": "rl", "choice_bias": "cb", "renormalize": "rn"}
_TAGS["expert_scales"] = "es"


class Router(Family[RouterParameters]):
    name = "router"
    summary = "A mixture's RMSNorm, float32 logits, and top-k choice with a bias and groups"
    parameters_type = RouterParameters
    tile_types = (GemvTile, GemmTile)
    template = "router/main.py.jinja"
    kernel_templates = ("router/logits.py.jinja",)

    def stages(self, parameters: RouterParameters) -> Sequence[Stage[Any]]:
        return [GemvStage(parameters), GemmStage(parameters)]

    def signatures(self, parameters: RouterParameters) -> Sequence[Signature]:
        return [parameters.logits, parameters.choose]

    def harness(self, parameters: RouterParameters) -> "Harness":
        from kgen.families.router.harness import RouterHarness

        return RouterHarness(parameters, self.signatures(parameters))

    def name_parts(self, parameters: RouterParameters) -> Mapping[str, str]:
        p, chosen = parameters, fields.without_defaults(parameters)
        parts = {"hidden_size": f"h{p.hidden_size}", "experts": f"e{p.experts}"}
        parts |= {"top_k": f"top{p.top_k}", "dtype": p.dtype.short}
        parts |= (
            {"groups": f"g{p.groups}", "top_groups": f"top{p.top_groups}"} if p.groups > 1 else {}
        )
        return parts | {name: tag for name, tag in _TAGS.items() if name in chosen}

    def template_variables(
        self, parameters: RouterParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        p = parameters
        groups = p.groups if p.limits_groups else 1
        return {
            "logits_tensors": [*p.logits.tensors, *p.logits.results],
            "choice_tensors": [*p.choose.tensors, *p.choose.results],
            "rounds_early": p.rounds_early,
            "is_float32": p.dtype.itemsize == 4,
            "limits_groups": p.limits_groups,
            "gemv_tokens": GEMV_TOKENS,
            "padded_hidden": next_power_of_two(p.hidden_size),
            "padded_groups": next_power_of_two(groups),
            "group_size": p.experts // groups,
            "padded_group_size": next_power_of_two(p.experts // groups),
        }


FAMILIES = (Router(),)
