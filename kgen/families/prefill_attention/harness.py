"""Sequences and pages that make sense together, and the cases that a signature cannot know."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from kgen.families.prefill_attention.parameters import PrefillParameters
from kgen.families.prefill_attention.reference import Builtin, Reference
from kgen.kit import attention
from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size
from kgen.kit.compare import expect_same_bits
from kgen.kit.derived import Recipe
from kgen.kit.harness import Case, Implementation, Promise, Reach, Workload
from kgen.kit.refusals import expect_refusal
from kgen.kit.signature import Signature
from kgen.kit.tensors import Tensors

_LONGEST_TESTED = 70  # new tokens of a sequence in most cases


class PrefillHarness(attention.AttentionHarness):
    """A size is the sequences, and the tokens of each. One number is the sequences."""

    parameters: PrefillParameters
    bench_sizes = ((16, 512), (4, 2048), (1, 8192))
    sample_sizes = ((1, 5), (3, 40), (2, 130))
    racing_size = (3, 700)
    normal_size = (2, 40)
    value_size = (2, 4)
    layout_size = (2, 3)

    def reference(self) -> Implementation:
        return Reference()

    def peers(self) -> Mapping[str, Implementation]:
        return {"torch": Builtin()}

    def describe(self, size: Size) -> str:
        return "{} sequences of {} tokens".format(*_pair(size))

    def recipe(self, size: Size, signature: Signature | None = None, shrunk: bool = True) -> Recipe:
        """Workloads have whole prompts. Other cases have short ones with pasts that differ."""
        batch, tokens = _pair(size)
        if not shrunk:
            return self._with([(0, tokens)] * batch)
        return self._with([(21 * row, min(tokens, _LONGEST_TESTED) + row) for row in range(batch)])

    def workload(self, size: Size) -> Workload:
        p, (batch, tokens) = self.parameters, _pair(size)
        flops = 2 * batch * p.heads * tokens**2 * p.head_dim
        return replace(super().workload(size), matrix_flops=flops)

    def own_cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        size = self.parameters.page_size
        mixed = self._with([(263, 9), (5, 0), (127, 1), (0, 67)])
        yield self.case("a past, no token, one token and a prompt", mixed, everywhere=True)
        for window in (1, 30, 200):
            yield self.case(f"a window of {window}", mixed.but(scalars={"window": window}))
        yield self.case("a soft cap", self.recipe((2, 5)).but(scalars={"soft_cap": 1.5}))
        for name, scale in (("a scale of zero", 0.0), ("a negative scale", -0.1)):
            yield self.case(name, self.recipe((2, 5)).but(scalars={"sm_scale": scale}))
        many = self._with([(row % 3, row % 65 == 0) for row in range(131)])
        yield self.case("more sequences than are searched at once", many, compiled=False)
        unwritten = dict.fromkeys(("k_cache", "v_cache"), attention.nan_from(9))
        yield self.case("NaN past the lengths", self._with([(4, 5), (0, 9)]).but(values=unwritten))
        two = self._with([(3 * size - 4, 4)] * 2)
        for name, values in {
            "shared pages": {"page_table": kinds.listed(5, 0, 3, 5, 0, 2)},
            "pages outside the cache": {"page_table": kinds.listed(5, -1, 6, 2**30, 0, -7)},
            "stray lengths": {"lengths": kinds.listed(2**30, -1)},
            "fewer tokens than new ones": {"lengths": kinds.listed(2, 0)},
            "rows in no sequence": {"starts": kinds.listed(2, 4, 5)},
            "stray starts": {"starts": kinds.listed(-3, 4, 2**30)},
        }.items():
            yield self.case(name, two.but(values=values), compiled=False)
        yield self.case("long prompts", self._with([(0, 2100), (900, 1300)]), reach=Reach.GPU)

    def own_promises(self) -> Iterator[Promise]:
        yield Promise("a negative window or soft cap is refused", self._negative_options)
        yield Promise("a cache past 2^31 elements", self._far_pages, Reach.THOROUGH)

    def _with(self, sequences: Sequence[tuple[int, int]]) -> Recipe:
        """Each sequence is its past, and its new tokens."""
        signature, lengths = self.parameters.signature, [sum(each) for each in sequences]
        starts = [0, *accumulate(count for _, count in sequences)]
        batch, entries = len(lengths), -(-max(lengths, default=0) // self.parameters.page_size)
        axes = {"tokens": starts[-1], "batch": batch, "entries": entries, "pages": batch * entries}
        values = {"lengths": kinds.listed(*lengths), "starts": kinds.listed(*starts)}
        return Recipe(
            signature, {**signature.sizes, **axes}, values | {"page_table": kinds.shuffled}
        )

    def _negative_options(self, module: Implementation, tensors: Tensors) -> None:
        arguments = self.recipe(2).arguments(tensors)
        for name in ("window", "soft_cap"):
            expect_refusal(name, module.run, arguments | {name: -1})

    def _far_pages(self, module: Implementation, tensors: Tensors) -> None:
        near = self.recipe(2).arguments(tensors)
        far = attention.with_far_pages(near, "page_table", ("k_cache", "v_cache"))
        expect_same_bits(module.run(**far), module.run(**near), "pages far into the cache")


def _pair(size: Size) -> tuple[int, int]:
    return size if isinstance(size, tuple) else (size, 3)
