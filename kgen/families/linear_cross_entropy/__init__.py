"""linear_cross_entropy: a language model's head and its loss, without all the logits at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kgen.families.linear_cross_entropy.parameters import (
    CHUNK_BYTES,
    FEWEST_CHUNKS,
    GROUP,
    LossParameters,
)
from kgen.kit import fields
from kgen.kit.family import Family, OneTile, Stage, next_power_of_two, num_warps_field
from kgen.kit.formatting import literal
from kgen.kit.signature import Signature

if TYPE_CHECKING:
    from kgen.kit.harness import Harness

_KERNELS = ("linear_cross_entropy/kernel.py.jinja",)
_BACKWARD_TEMPLATE = "linear_cross_entropy/backward.py.jinja"
_BACKWARD_KERNELS = (_BACKWARD_TEMPLATE, "linear_cross_entropy/backward_by_tokens.py.jinja")
_FINISHING = {
    "mean": "in_range, losses, labels, count, loss",
    "sum": "in_range, losses, loss",
    "none": "in_range",
}


@dataclass(frozen=True)
class Tile:
    block: int = fields.power_of_two("Logits that a program takes at once.", 256, 16_384)
    num_warps: int = num_warps_field()


class LogitsStage(OneTile[Tile]):
    """Either pass reads a chunk once, so each thread needs a few 16-byte loads under way."""

    def __init__(self, name: str, templates: tuple[str, ...], p: LossParameters) -> None:
        block = min(max(next_power_of_two(p.vocab_size // FEWEST_CHUNKS), GROUP), 4096)
        others = [Tile(each, warps) for each in (2048, 4096, 8192) for warps in (4, 8, 16)]
        super().__init__(name, Tile(block, max(block // 512, 1)), others, timed_at=(2048,))
        self.templates, self.backward = templates, templates == _BACKWARD_KERNELS


class LinearCrossEntropy(Family[LossParameters]):
    name = "linear_cross_entropy"
    summary = "The cross entropy of x @ weight.T, without all the logits at once"
    parameters_type = LossParameters
    tile_types = (Tile,)
    optional_stages = ("backward",)
    template = "linear_cross_entropy/main.py.jinja"
    backward_template = _BACKWARD_TEMPLATE

    def stages(self, parameters: LossParameters) -> Sequence[Stage[Any]]:
        backward = [LogitsStage("backward", _BACKWARD_KERNELS, parameters)] * parameters.backward
        return [
            LogitsStage("loss", _KERNELS, parameters),
            *backward,
        ]

    def signatures(self, parameters: LossParameters) -> Sequence[Signature]:
        return [parameters.signature]

    def harness(self, parameters: LossParameters) -> "Harness":
        from kgen.families.linear_cross_entropy.harness import LossHarness

        return LossHarness(parameters, [parameters.signature])

    def name_parts(self, parameters: LossParameters) -> Mapping[str, str]:
        p = parameters
        sizes = {"hidden_size": f"h{p.hidden_size}", "vocab_size": f"v{p.vocab_size}"}
        return sizes | {"dtype": p.dtype.short}

    def template_variables(
        self, parameters: LossParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        p, gradients, is_reduced = parameters, parameters.gradients, parameters.reduction != "none"
        made = (f"grad_{name}" for name in gradients.of)
        return {
            "formula": _formula(p),
            "arguments": list(p.arguments),
            "backward_parameters": ["grad_loss", *gradients.saves, *gradients.keeps, *made],
            "head": ", ".join(p.head),
            "differentiated": gradients.of,
            "wants": list(gradients.flags),
            "sums": list(gradients.keeps),
            "losses": "losses" if is_reduced else "loss",
            "finishing": _FINISHING[p.reduction],
            "loss_shape": "[]" if is_reduced else "[...]",
            "group": GROUP,
            "fewest_chunks": FEWEST_CHUNKS,
            "chunk_logits": f"2**{(CHUNK_BYTES // p.dtype.itemsize).bit_length() - 1}",
        }


def _formula(p: LossParameters) -> list[str]:
    lines, cap = ["logits = x @ weight.T" + " + bias" * p.bias], literal(p.softcap)
    lines += [f"logits = {literal(p.logit_scale)} * logits"] * (p.logit_scale != 1)
    lines += [f"logits = {cap} * tanh(logits / {cap})"] * bool(p.softcap)
    smoothing = f", label_smoothing={literal(p.label_smoothing)}" * bool(p.label_smoothing)
    return [*lines, f'loss = cross_entropy(logits, labels, reduction="{p.reduction}"{smoothing})']


FAMILIES = (LinearCrossEntropy(),)
