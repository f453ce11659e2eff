"""What the loss adds to the cases and properties that its signature gives."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
import triton

from kgen.families.linear_cross_entropy.reference import Builtin, Reference
from kgen.kit import tensors as kinds
from kgen.kit.compare import MismatchError, Tolerance
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.harness import Case, Compiled, Implementation, Promise, Reach, Workload
from kgen.kit.tensors import Tensors, Values

_LARGEST_INTERPRETED_HEAD = 2**26


class LossHarness(SignatureHarness):
    bench_sizes = (512, 2048, 8192)
    normal_size, value_size, layout_size = 5, 5, 4
    gradient_size, largest_gradient_size = 9, 1031

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        builtin = Builtin(self.parameters)
        return {"torch": builtin, "torch.compile": Compiled(builtin)}

    def shrunk(self) -> Mapping[str, int]:
        """Four chunks, of which the last is partly filled."""
        p = self.parameters
        sizes = {"VOCAB": min(p.vocab_size, 901), "HIDDEN": min(p.hidden_size, 64)}
        return sizes if triton.knobs.runtime.interpret else {}

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        vocabulary, hidden = _head(recipe)
        return {
            "weight": kinds.normal(scale=2 * hidden**-0.5),
            "labels": _labels(vocabulary, self.parameters.ignore_index),
            "count": kinds.integers(3, 40),
        }

    def extremes(self) -> Mapping[str, Values]:
        return {
            "tiny values": kinds.normal(scale=1e-3),
            "large values": kinds.normal(scale=50.0),  # their exponentials would overflow
            "heavy tails": kinds.cauchy(scale=0.01),
            "zeros": kinds.constant(0.0),
            "NaN and infinity": kinds.with_non_finite,
        }

    def tolerance(self, recipe: Recipe) -> Tolerance:
        """float32's error in a logit, which grows with the logit or its cap, is one in exp."""
        is_large = recipe.values.get("x") is self.extremes()["large values"]
        size = max(50 * is_large * self.parameters.logit_scale, self.parameters.softcap / 4, 1)
        return Tolerance(noise=max(4, math.sqrt(_head(recipe)[1])) * size * 2.0**-23)

    def gradient_tolerance(self, recipe: Recipe) -> Tolerance:
        """That of x is a sum over the vocabulary, which tensor cores truncate every 16 terms."""
        usual, terms = super().gradient_tolerance(recipe), _head(recipe)[0]
        return replace(usual, noise=usual.noise + math.sqrt(terms) * 2.0**-23)

    def workload(self, size: int) -> Workload:
        flops = 2 * size * self.parameters.hidden_size * self.parameters.vocab_size
        return replace(super().workload(size), matrix_flops=flops * self.passes)

    def cases(self, limits: Sequence[int]) -> Iterator[Case]:
        p = self.parameters
        is_huge = p.hidden_size * p.vocab_size > _LARGEST_INTERPRETED_HEAD
        for case in super().cases(limits):
            yield replace(case, reach=Reach.GPU) if is_huge and case.name == "normal" else case

    def own_cases(self, limits: Sequence[int]) -> Iterator[Case]:
        p, base = self.parameters, self.recipe(self.value_size)
        case = self.gradient_case if p.backward else self.case
        for name, label in {"ignored": p.ignore_index, "the first": 0}.items():
            alike = base.but(values={"labels": kinds.integers(label, label + 1)})
            yield case(f"every label is {name}", alike.but(dtypes={"count": None}), compiled=False)
        ends = base.but(values={"labels": _at_the_ends(_head(base)[0])})
        yield case("labels at the ends of chunks", ends, compiled=False)
        if p.bias and not (p.label_smoothing or p.softcap):
            values = {"bias": _first_half_forbidden, "labels": _last(_head(base)[0])}
            yield case("a bias of minus infinity", base.but(values=values), compiled=False)
        if p.backward and p.reduction == "mean":
            scaled = {"grad_loss": kinds.constant(65_536.0), "count": kinds.constant(2.0**20)}
            yield case("a loss scale", base.but(values=scaled), compiled=False)
        if triton.knobs.runtime.interpret:  # so that a chunk is several blocks
            wide = base.but(lengths={"VOCAB": p.vocab_size, "HIDDEN": min(p.hidden_size, 8)})
            yield case("the whole vocabulary", wide.but(values=self.usual_values(wide)))

    def own_promises(self) -> Iterator[Promise]:
        if triton.knobs.runtime.interpret:  # on a GPU, the assertion would end the process's work
            yield Promise("a label out of range is an error", self._stray_labels)

    def _stray_labels(self, module: Implementation, tensors: Tensors) -> None:
        recipe = self.recipe(2)
        for stray in {-1, _head(recipe)[0], 2**32, -(2**32)} - {self.parameters.ignore_index}:
            arguments = recipe.arguments(tensors) | {"labels": torch.tensor([0, stray])}
            try:
                self.call(module, recipe, tensors, arguments)()
            except RuntimeError as error:
                if "labels" not in str(error):
                    raise
            else:
                raise MismatchError(f"the label {stray} was accepted")


def _head(recipe: Recipe) -> tuple[int, ...]:
    return recipe.signature.tensors["weight"].shape(recipe.lengths)


@functools.cache
def _labels(vocabulary: int, ignored: int) -> Values:
    def draw(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        labels = kinds.integers(0, vocabulary)(empty, generator)
        labels.view(-1)[2::4] = ignored
        return labels

    return draw


def _last(vocabulary: int) -> Values:
    return kinds.integers(vocabulary - 1, vocabulary)


def _at_the_ends(vocabulary: int) -> Values:
    ends = torch.tensor([0, 255, 256, 512, vocabulary]).clamp(max=vocabulary - 1)
    return lambda empty, generator: ends.to(empty.device)


def _first_half_forbidden(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    empty.normal_(generator=generator)[: len(empty) // 2] = -math.inf
    return empty
