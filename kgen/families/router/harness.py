"""The router in torch, and logits whose choice no rounding can change."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton

from kgen.families.router.parameters import RouterParameters
from kgen.kit import far_rows
from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size
from kgen.kit.compare import MismatchError, Tolerance
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.harness import Case, Implementation, Promise, Reach
from kgen.kit.tensors import Tensors, Values, rounded, torch_dtype, widen


class Reference:
    """The definition. The logits are those of the rounded tokens, as the model's own are."""

    def __init__(self, parameters: RouterParameters, nudge: float = 0.0) -> None:
        self._parameters, self._nudge = parameters, nudge

    def at_ties(self) -> list["Reference"]:
        """float32's error in the norm's scale decides which way a value near a tie rounds."""
        return [Reference(self._parameters, nudge) for nudge in (-(2.0**-21), 2.0**-21)]

    def run(self, x: torch.Tensor, norm_weight: Any, weight: Any, *others: Any) -> Any:
        p, rows = self._parameters, widen(x)
        rows = rows * (
            torch.rsqrt(rows.square().mean(-1, keepdim=True) + p.eps) * (1 + self._nudge)
        )
        rows = rounded(rows, torch_dtype(p.dtype)) if p.rounds_early else rows
        normalized = (rows * norm_weight).to(x.dtype)
        inputs = (rows * others[0]).to(x.dtype) if p.input_scales else normalized
        logits = widen(inputs) @ widen(weight).T * p.alpha
        return normalized, logits + others[-1] if p.bias else logits

    def choose(self, logits: torch.Tensor, *others: torch.Tensor) -> Any:
        """Of equal keys the first wins, which `topk` leaves open."""
        p = self._parameters
        scores, keys = self.keys(logits, *others[: p.choice_bias])
        experts = keys.argsort(dim=-1, descending=True, stable=True)[..., : p.top_k]
        scores = scores.gather(-1, experts)
        scores = scores / (scores.sum(-1, keepdim=True) + 1e-20) if p.renormalize else scores
        return experts.int(), scores * p.scale * (others[-1][experts] if p.expert_scales else 1)

    def keys(self, logits: torch.Tensor, *bias: torch.Tensor) -> tuple[Any, Any]:
        """All experts' scores, and what they are chosen by."""
        p = self._parameters
        logits = rounded(logits, torch_dtype(p.dtype)) if p.round_logits else logits
        scores = logits.softmax(-1) if p.scoring == "softmax" else logits.sigmoid()
        biased = scores + bias[0] if bias else scores
        keys = biased if bias else logits
        if p.limits_groups:
            order = self.group_scores(biased).argsort(dim=-1, descending=True, stable=True)
            is_out = (order.argsort(dim=-1) >= p.top_groups).repeat_interleave(p.group_size, -1)
            keys = keys.masked_fill(is_out, -math.inf)
        return scores, keys

    def group_scores(self, biased: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(biased, -1, (self._parameters.groups, -1)).topk(2).values.sum(-1)


def _bias(count: int) -> torch.Tensor:
    """Large enough to change the choice, and exact in 16 bits."""
    return (torch.arange(count) * 37 % 64 - 32) / 128


def _biases(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return _bias(len(empty)).to(empty.device)


@functools.cache
def _decisive(p: RouterParameters, scale: float = 1.0) -> Values:
    """A row in which two rivals are nearly equal gives way to the clearest row of a few hundred."""

    def draw(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        count, reference = empty.numel() // p.experts, Reference(p)
        rows = empty.new_empty(count + 200, p.experts).normal_(0, scale, generator=generator)
        bias = [_bias(p.experts).to(rows.device)] * p.choice_bias
        scores, keys = reference.keys(rows.double(), *bias)
        rivals = [keys.topk(min(p.top_k + 1, p.top_groups * p.group_size)).values] * p.choice_bias
        if p.limits_groups:
            rivals.append(reference.group_scores(sum(bias, scores)).topk(p.top_groups + 1).values)
        gaps = torch.cat([rows[:, :1] * 0 + 1, *(-each.diff() for each in rivals)], 1).amin(1)
        return rows.where(gaps[:, None] > 1e-5, rows[gaps.argmax()])[:count].view(empty.shape)

    return draw


def _ties(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Zeros of both signs among them."""
    return empty.normal_(generator=generator).round_()


class RouterHarness(SignatureHarness):
    parameters: RouterParameters
    bench_sizes = (1, 16, 256, 4096)
    sample_sizes = (1, 40, 600)
    normal_size = 2

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def describe(self, size: Size) -> str:
        return f"{size} tokens"

    def shrunk(self) -> Mapping[str, int]:
        hidden = self.parameters.hidden_size
        return {"HIDDEN": min(hidden, 256 + hidden % 256)} if triton.knobs.runtime.interpret else {}

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        weight = kinds.normal(scale=self.parameters.hidden_size**-0.5)
        return {"weight": weight, "logits": _decisive(self.parameters), "choice_bias": _biases}

    def tolerance(self, recipe: Recipe) -> Tolerance:
        """There are few logits to average over. Tensor cores also truncate every 16 terms."""
        depth = self.parameters.hidden_size if recipe.signature.name == "run" else 0
        return Tolerance(rms=1.5, noise=max(16, math.sqrt(depth), depth / 16) * 2.0**-23)

    def cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        """Scores that underflow or saturate would tie in float32 alone."""
        unfit = {f"choose: {name}" for name in self.extremes()}
        return (c for c in super().cases(limits) if c.name.partition(", at")[0] not in unfit)

    def own_cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        p, recipe = self.parameters, self.recipe(9, self.parameters.choose)
        unbiased = {"choice_bias": kinds.constant(0.0)}
        for name, values in {
            "equal logits": {"logits": kinds.constant(0.5), **unbiased},
            "large logits": {"logits": _decisive(p, 4.0)},
            **({} if p.limits_groups else {"tied logits": {"logits": _ties, **unbiased}}),
        }.items():
            yield self.case(f"choose: {name}", recipe.but(values=values), compiled=False)
        wide = self.recipe(max(self.sample_sizes[1], 33)).but(
            dtypes={"weight": p.weight_dtypes[-1]}
        )
        yield self.case("many tokens and a float32 weight", wide, everywhere=True)
        yield replace(self.sample(4099), reach=Reach.GPU)

    def own_promises(self) -> Iterator[Promise]:
        yield Promise("NaN still chooses different experts", self._not_finite)
        yield Promise("past 2^31 elements", self._many_rows, Reach.THOROUGH)

    def _not_finite(self, module: Implementation, tensors: Tensors) -> None:
        p = self.parameters
        arguments = self.recipe(4, p.choose).arguments(tensors)
        logits = arguments["logits"].clone()
        logits[0], logits[1], logits[2, 0], logits[3, -1] = math.nan, -math.inf, math.nan, math.inf
        for row in module.choose(**arguments | {"logits": logits})[0].tolist():
            if len(set(row).intersection(range(p.experts))) != p.top_k:
                raise MismatchError(f"it chose the experts {row}")

    def _many_rows(self, module: Implementation, tensors: Tensors) -> None:
        arguments = self.recipe(far_rows.PERIOD).arguments(tensors)
        arguments["x"] = arguments["x"].repeat(80, 1)  # so that both calls take the same tile
        far_rows.expect_same_to_the_end(module.run, arguments, ("x",))
