"""Routings that are hard to get right, and sizes that the interpreter can afford."""

import functools
import importlib.util
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
import triton

from kgen.families.moe.parameters import MoeParameters
from kgen.families.moe.reference import GroupedMm, Reference
from kgen.families.moe.tiles import LONGEST_STEP
from kgen.families.quantized_gemm import values as packed
from kgen.kit import far_rows
from kgen.kit import tensors as kinds
from kgen.kit.compare import Tolerance, expect_same_bits
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.harness import Case, Implementation, Promise, Reach, Workload
from kgen.kit.tensors import Tensors, Values


@functools.cache
def _scales(size: float) -> Values:
    """Far apart, so that a neighbour's is no substitute."""
    return lambda empty, generator: empty.uniform_(0.25 * size, 1.5 * size, generator=generator)


@functools.cache
def _different_experts(count: int, alike: bool = False) -> Values:
    def draw(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        keys = empty.new_empty(*empty.shape[:-1], count).uniform_(generator=generator)
        chosen = keys.argsort(dim=-1, stable=True)[..., : empty.shape[-1]]
        return chosen[:1].expand_as(chosen) if alike else chosen

    return draw


def _permutations(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return empty.uniform_(generator=generator).argsort(dim=-1, stable=True)


def _all_alike(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Every token takes the same experts, and the others get none."""
    return empty.normal_(generator=generator)[:1].expand_as(empty)


def _ties(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Zeros of both signs among them."""
    return empty.normal_(generator=generator).round_()


def _one_allowed(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    empty.normal_(generator=generator)
    return empty.where(empty == empty.amax(1, keepdim=True), -math.inf)


def _spoiled(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Every other token has a NaN, only NaN, only minus infinity, or an infinity."""
    empty.normal_(generator=generator)
    empty[0::8, 0] = empty[2::8] = math.nan
    empty[4::8], empty[6::8, 0] = -math.inf, math.inf
    return empty


_ROUTINGS: Mapping[str, Values] = {
    "all tokens on the same experts": _all_alike,
    "tied logits": _ties,
    "logits far below zero": kinds.normal(mean=-200.0, scale=3.0),
    "logits of minus infinity": _one_allowed,
    "NaN in some tokens' logits": _spoiled,
    "NaN in all logits": kinds.constant(math.nan),  # a single token needs experts even then
}


class MoeHarness(SignatureHarness):
    parameters: MoeParameters
    bench_sizes = (1, 16, 256, 4096)
    normal_size = 1

    def __init__(self, parameters: MoeParameters) -> None:
        super().__init__(parameters, [parameters.signature])
        self.layout_size = max(parameters.gemv_tokens, 1) + 1
        self.sample_sizes = (1, 17, parameters.tokens_for(50))
        self.racing_size = parameters.tokens_for(288)  # whose last tiles differ in height

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        """The reference waits for the GPU, so no graph can time it."""
        p, has_transformers = self.parameters, importlib.util.find_spec("transformers") is not None
        is_usual = (p.activation, p.layout, p.bias) == ("silu", "halves", False)
        return {"grouped_mm": GroupedMm(p)} if has_transformers and is_usual else {}

    def describe(self, size: int) -> str:
        return f"{size} tokens"

    def shrunk(self) -> Mapping[str, int]:
        return self._at_most(32)

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        """So that the experts' sum is about as large as x and the residual."""
        p, (hidden, inner), values = self.parameters, _depths(recipe), dict[str, Values]()
        for name, size in {"gate_up": hidden**-0.5, "down": 2 * inner**-0.5}.items():
            if p.scheme is None:
                values[name] = kinds.normal(scale=size)
                continue
            values[name], scales = packed.weights(p.scheme), size / packed.SPREADS[p.weights]
            values[f"{name}_scales"] = values[f"{name}_row_scales"] = _scales(scales)
            if p.scheme.is_fp4:
                values[f"{name}_scales"] = packed.fp4_scales(p.weights, size)
            values[f"{name}_zeros"] = kinds.integers(0, 2**p.scheme.bits)
        if p.is_routed:
            values |= {"experts": _different_experts(p.experts), "scores": _scales(1 / p.top_k)}
        return values | ({"order": _permutations} if p.act_order else {})

    def extremes(self) -> Mapping[str, Values]:
        """The product of a large gate and a large up would leave float16's range."""
        return {
            "tiny values": kinds.normal(scale=0.05),
            "large values": kinds.normal(scale=10.0),
            "heavy tails": kinds.cauchy(scale=1e-4),
            "offset mean": kinds.normal(mean=5.0),
            "zeros": kinds.constant(0.0),
            "NaN and infinity": kinds.with_non_finite,
        }

    def tolerance(self, recipe: Recipe) -> Tolerance:
        """Two float32 sums in another order. Tensor cores also truncate every 16 terms."""
        k, truncates = sum(_depths(recipe)), self.parameters.dtype.itemsize == 2
        return Tolerance(noise=max(8, math.sqrt(k), k / 64 * truncates) * 2.0**-23)

    def workload(self, size: int) -> Workload:
        """Only the experts that some token takes are read. That is their expected number."""
        p, recipe = self.parameters, self.recipe(size, shrunk=False).but(dtypes={"residual": None})
        idle = (1 - p.top_k / p.experts) ** size
        lengths = {**recipe.lengths, "EXPERTS": round(p.experts * (1 - idle))}
        moved = p.signature.bytes_moved(lengths) - size * p.hidden_size * p.dtype.itemsize
        flops = 2 * size * p.top_k * sum(n * k for n, k in p.shapes.values())
        return Workload(self.case(self.describe(size), recipe), moved, flops)

    def own_cases(self, limits: Sequence[int]) -> Iterator[Case]:
        p = self.parameters
        for tokens in (max(p.gemv_tokens, 1), 9):
            recipe = self.recipe(tokens).but(dtypes={"residual": None})
            yield self.case(f"{tokens} tokens alone", recipe, everywhere=True)
            if p.act_order:
                two = recipe.but(alternatives={"order": 1})
                yield self.case(f"{tokens} tokens, two orders", two, everywhere=True)
            for name, logits in () if p.is_routed else _ROUTINGS.items():
                routed = recipe.but(values={"logits": logits})
                yield self.case(f"{tokens} tokens, {name}", routed, compiled=False)
            padded = recipe.but(layouts={"x": kinds.padded_rows})
            yield self.case(f"{tokens} tokens in padded rows", padded, compiled=False)
        crowded = self.recipe(531).but(
            values={"logits": _all_alike, "experts": _different_experts(p.experts, alike=True)}
        )
        yield self.case("several tiles and a short one", crowded, as_size=2**30, compiled=False)
        for size in [*limits, 2**30]:
            wide = self.recipe(self.layout_size).but(lengths=self._at_most(LONGEST_STEP))
            wide = wide.but(values=self.usual_values(wide))
            name = f"several steps of the tiles for {size} tokens"
            yield self.case(name, wide, as_size=size, compiled=False)
            if p.act_order:
                two = wide.but(alternatives={"order": 1})
                yield self.case(f"{name}, two orders", two, as_size=size)
        yield self.case("many tokens", self.recipe(4099), reach=Reach.GPU)
        for pairs in (140, 270, 330, 400):  # so that last tiles have every height
            uneven, name = self.recipe(p.tokens_for(pairs)), f"about {pairs} pairs for each expert"
            yield self.case(name, uneven, reach=Reach.GPU, as_size=2**30)

    def own_promises(self) -> Iterator[Promise]:
        """A call has at most 2^30 pairs, so narrower rows never get that far."""
        if max(self.parameters.hidden_size, self.parameters.intermediate_size) > 2:
            yield Promise("past 2^31 elements", self._many_tokens, Reach.THOROUGH)

    def _at_most(self, period: int) -> Mapping[str, int]:
        """For the interpreter. Blocks of up to `period` divide these as they do the real sizes."""
        if not triton.knobs.runtime.interpret:
            return {}
        p, names = self.parameters, ("hidden_size", "intermediate_size")
        period = max(period, p.scale_rows)
        sizes = {name: min(getattr(p, name), period + getattr(p, name) % period) for name in names}
        return replace(p, **sizes).signature.sizes

    def _many_tokens(self, module: Implementation, tensors: Tensors) -> None:
        """In the experts' outputs. The same tiles take both calls, so their bits agree."""
        p = self.parameters
        period = far_rows.PERIOD * p.tokens_for(8)
        arguments = self.recipe(period).arguments(tensors)
        by_token = [n for n, t in p.signature.tensors.items() if not t.shapes[0][0].is_fixed]
        repeats = 2**31 // (period * p.top_k * max(p.hidden_size, p.intermediate_size)) + 2
        repeated = {name: arguments[name].repeat(repeats, 1) for name in by_token}
        last = module.run(**arguments | repeated)[-period:]
        expect_same_bits(last, module.run(**arguments), "the last tokens")


def _depths(recipe: Recipe) -> tuple[int, int]:
    hidden, inner = recipe.lengths["HIDDEN"], recipe.lengths["INTERMEDIATE"]
    assert isinstance(hidden, int) and isinstance(inner, int)
    return hidden, inner
