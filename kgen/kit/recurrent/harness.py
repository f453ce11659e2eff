"""Sequences, slots and gates that make sense together, and the traps of a recurrent state."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size, sizes_around
from kgen.kit.compare import Tolerance, expect_same_bits
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.harness import Case, Implementation, Promise, Reach, Workload
from kgen.kit.refusals import expect_refusal
from kgen.kit.signature import Signature
from kgen.kit.tensors import Tensors, Values

_INDICES = ("slots", "lengths", "starts", "counts")
_COUNTS, _PASTS = (5, 2, 1, 70), (11, 0, 2, 64, 1)  # of the sequences of most cases, in turn


@functools.cache
def _with_rows(value: float, *rows: int) -> Values:
    def values(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        empty.normal_(generator=generator)[list(rows)] = value
        return empty

    return values


@functools.cache
def with_spikes(columns: int, height: float) -> Values:
    """In the last columns of every ninth token, which are some heads' time steps."""

    def values(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        empty.normal_(generator=generator)[3::9, -columns:] = height
        return empty

    return values


class RecurrentHarness(SignatureHarness):
    """One number is the batch of a step. Two are a prefill's sequences, and the tokens of each."""

    parameters: Any  # with `taps`, `chunk`, `dtype`, and the signatures `step` and `prefill`
    flops = 0  # of a prefill, for each token and element of the state
    bench_sizes = (1, 16, 256, (1, 8192), (16, 512))
    sample_sizes = (1, 5, (2, 130))
    normal_size, value_size, layout_size = 4, 4, 2

    def describe(self, size: Size) -> str:
        if isinstance(size, tuple):
            return f"a prefill of {size[0]} x {size[1]}"
        return f"a step of {size}"

    def recipe(self, size: Size, signature: Signature | None = None, shrunk: bool = True) -> Recipe:
        if isinstance(size, tuple):
            return self.prefill_of([size[1]] * size[0], [0] * size[0], gap=0, shrunk=shrunk)
        if signature is self.parameters.prefill:
            counts, pasts = (
                [*itertools.islice(itertools.cycle(n), size)] for n in (_COUNTS, _PASTS)
            )
            return self.prefill_of(counts, pasts, shrunk=shrunk)
        return self.step_of([self.parameters.taps + 3 * row for row in range(size)], shrunk)

    def workload(self, size: Size) -> Workload:
        sequences, count = size if isinstance(size, tuple) else (size, 1)
        sizes, state = self.parameters.step.sizes, self.parameters.step.tensors.get("state")
        rows = sequences * count * (sizes["WIDTH"] + sizes["OUT_WIDTH"])
        moved = rows + (sequences + 1) * sizes["TAPS"] * sizes["CHANNELS"]
        moved *= self.parameters.dtype.itemsize
        states = math.prod(state.shape({**sizes, "slots": sequences, "copies": 1})) if state else 0
        if isinstance(size, tuple):
            return Workload(self.sample(size), moved + 4 * states, self.flops * count * states)
        return Workload(self.sample(size), moved + 8 * states)

    def screening(self, sizes: Sequence[Size]) -> list[Case]:
        """The recurrence would take seconds over a prefill of the timed length."""
        return [self.sample((s[0], 200) if isinstance(s, tuple) else s) for s in sizes[:1]]

    def extremes(self) -> Mapping[str, Values]:
        """Larger values than these would leave float16's range in the state."""
        return {
            "tiny values": kinds.normal(scale=1e-3),
            "large values": kinds.normal(scale=100.0),
            "offset mean": kinds.normal(mean=3.0),
            "zeros": kinds.constant(0.0),
            "NaN and infinity": kinds.with_non_finite,
        }

    def tolerance(self, recipe: Recipe) -> Tolerance:
        """A prefill also rounds the operands of its products."""
        usual = Tolerance(noise=16 * 2.0**-23)
        return replace(usual, rms=1.5) if recipe.signature.name == "prefill" else usual

    def case(self, name: str, recipe: Recipe, **options: Any) -> Case:
        """No two sequences share a slot. A NaN reaches back to the start of its chunk."""
        layouts = {
            key: layout
            for key, layout in recipe.layouts.items()
            if key not in _INDICES or layout is not kinds.broadcast_rows
        }
        if recipe.signature.name == "prefill" and recipe.values.get("x") is kinds.with_non_finite:
            recipe = recipe.but(values={"x": _with_rows(math.nan, 1)})
        return super().case(name, replace(recipe, layouts=layouts), **options)

    def cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        """A state without copies is refused."""
        return (case for case in super().cases(limits) if "empty copies" not in case.name)

    def own_cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        for name, recipe in (*self.step_traps().items(), *self.prefill_traps().items()):
            prefix = "prefill: " * (recipe.signature.name == "prefill")
            yield self.case(prefix + name, recipe, compiled=False)
        for size in sizes_around(limits):
            ragged = self.prefill_of([66, *[1] * (size - 1)], [3] * size)
            yield self.case(f"prefill: {size} sequences", ragged, everywhere=True)

    def own_promises(self) -> Iterator[Promise]:
        yield Promise("too little state is refused", self._too_little_state, everywhere=False)
        yield Promise("states past 2^31 elements", self._far_slots, Reach.THOROUGH)
        yield Promise("prefill: rows past 2^31 elements", self._far_rows, Reach.THOROUGH)

    def step_traps(self) -> dict[str, Recipe]:
        p, young = self.parameters, self.step_of([0, 1, 2, 9])
        strays = {"slots": kinds.listed(-1, 5, 2, 1), "lengths": kinds.listed(4, 4, 0, 4)}
        return {
            "the first tokens": young,
            "a first token over NaN": self._over_nan(self.step_of([0, 0])),
            "in place": young.but(lengths={"ring": p.taps, "copies": 1}),
            "stray slots and lengths": young.but(values=strays),
        }

    def prefill_traps(self) -> dict[str, Recipe]:
        p, short = self.parameters, self.prefill_of([3, 20, 2], [1, 7, 0])
        chunk = p.chunk
        gaps = _with_rows(math.nan, *range(70), *range(73, 143), *range(145, 215))
        return {
            "around a chunk's length": self.prefill_of(
                [chunk - 1, 0, chunk, chunk + 1], [0, 4, 1, 2]
            ),
            "no gaps": self.prefill_of([1, 2, 3, 9], [0, 0, 2, 1], gap=0),
            "NaN in the gaps": self.prefill_of([3, 2], [0, 5], gap=70).but(values={"x": gaps}),
            "first tokens over NaN": self._over_nan(self.prefill_of([2, 9], [0, 0])),
            "in place": short.but(lengths={"ring": p.taps, "copies": 1}),
            "a long ring": short.but(lengths={"ring": 19, "copies": 3}),
            "stray slots": short.but(values={"slots": kinds.listed(-1, 4, 2)}),
            "no tokens": self.prefill_of([0, 0], [0, 3], gap=0),
            "many empty sequences": self.prefill_of([*[0] * 129, 2], [1] * 130, gap=0),
        }

    def decay_traps(self) -> dict[str, Recipe]:
        """Of a prefill, if there is a state that decays."""
        long = self.prefill_of([2 * self.parameters.chunk + 9], [5])
        return {
            "a weak decay": long.but(values={"A_log": kinds.constant(-9.0)}),
            "a strong decay": long.but(values={"A_log": kinds.constant(3.0)}),
        }

    def step_of(self, pasts: Sequence[int], shrunk: bool = True) -> Recipe:
        lengths = [past + 1 for past in pasts]
        return self._of(self.parameters.step, lengths, shrunk).but(lengths={"batch": len(pasts)})

    def prefill_of(
        self, counts: Sequence[int], pasts: Sequence[int], gap: int = 1, shrunk: bool = True
    ) -> Recipe:
        """With `gap` rows before, between and after the sequences."""
        *starts, tokens = itertools.accumulate((count + gap for count in counts), initial=gap)
        lengths = [past + count for past, count in zip(pasts, counts, strict=True)]
        return self._of(self.parameters.prefill, lengths, shrunk).but(
            lengths={"tokens": tokens, "sequences": len(counts)},
            values={"starts": kinds.listed(*starts), "counts": kinds.listed(*counts)},
        )

    def _of(self, signature: Signature, lengths: Sequence[int], shrunk: bool) -> Recipe:
        """The decay is weak enough that a wrong state still shows a chunk later."""
        axes = {"slots": len(lengths) + 1, "ring": max(self.parameters.taps + 1, 6), "copies": 2}
        values = {
            "slots": kinds.listed(*range(len(lengths), 0, -1)),
            "lengths": kinds.listed(*lengths),
            "state": kinds.normal(scale=0.3),
            "conv_weight": kinds.normal(scale=0.5),
            "A_log": kinds.normal(mean=-3.5),
        }
        return Recipe(
            signature, {**signature.sizes, **axes, **(self.shrunk() if shrunk else {})}, values
        )

    @staticmethod
    def _over_nan(recipe: Recipe) -> Recipe:
        return recipe.but(values=dict.fromkeys(("conv_state", "state"), kinds.constant(math.nan)))

    def _too_little_state(self, module: Implementation, tensors: Tensors) -> None:
        for signature in self.signatures:
            recipe, entry = self.recipe(1, signature, shrunk=False), getattr(module, signature.name)
            short = recipe.but(lengths={"ring": self.parameters.taps - 1})
            expect_refusal("conv_state", entry, short.arguments(tensors))
            if "state" in signature.tensors:
                expect_refusal("state", entry, recipe.but(lengths={"copies": 0}).arguments(tensors))

    def _far_slots(self, module: Implementation, tensors: Tensors) -> None:
        for signature in self.signatures:
            held = [name for name, tensor in signature.tensors.items() if tensor.is_written]
            near = self.recipe(2, signature).arguments(tensors)
            tensors.refill(tensors.seed)
            skipped = 2**31 // max(near[name][0].numel() for name in held)
            far = {"slots": near["slots"] + skipped}
            for name in held:
                far[name] = near[name].new_empty(skipped + len(near[name]), *near[name].shape[1:])
                far[name][skipped:] = near[name]
            entry = getattr(module, signature.name)
            got = [entry(**near | far), *(far.pop(name)[skipped:] for name in held)]
            expect_same_bits(got, [entry(**near), *(near[name] for name in held)], "far slots")
            del got

    def _far_rows(self, module: Implementation, tensors: Tensors) -> None:
        near = self.recipe((1, 70)).arguments(tensors)
        skipped = 2**31 // near["x"].shape[1] + 1
        x = near["x"].new_empty(skipped + 70, near["x"].shape[1])
        x[skipped:] = near["x"]
        got = module.prefill(**near | {"x": x, "starts": near["starts"] + skipped})
        expect_same_bits(got[skipped:], module.prefill(**near), "rows far into x")
