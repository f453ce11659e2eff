"""Several new tokens for each row, which are as many steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kgen.families.decode_attention.harness import AttentionHarness
from kgen.families.decode_attention.parameters import MOST_TOKENS
from kgen.families.decode_attention.reference import Reference
from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size
from kgen.kit.derived import Recipe
from kgen.kit.harness import Case, Implementation, Promise
from kgen.kit.refusals import expect_refusal
from kgen.kit.tensors import Tensors


class Steps(Reference):
    def run(self, qkv: torch.Tensor, *others: Any, **options: Any) -> Any:  # type: ignore[override]
        p = self.parameters
        given = dict(zip([*p.signature.arguments][1:], others, strict=False))
        room = given["page_table"].shape[1] * p.page_size - (len(qkv) - 1)
        results = []
        for index, token in enumerate(qkv):
            own = {"lengths": given["lengths"].clamp(max=room) + index}
            own |= {"positions": given["positions"][index]} if p.rotates else {}
            results.append(super().run(token, *(given | own).values(), **options))
        if not results:
            shape = (0, qkv.shape[1], p.heads)
            return qkv.new_empty(*shape, p.head_dim), kinds.widen(qkv.new_empty(shape))
        return tuple(map(torch.stack, zip(*results, strict=True)))


class DraftsHarness(AttentionHarness):
    bench_sizes = ((1, 512), (4, 512), (1, 32_768), (4, 2048))

    def reference(self) -> Implementation:
        return Steps(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        return {}

    def _with_rows(self, lengths: Sequence[int], context: int, starts: bool = False) -> Recipe:
        tokens = 5 if context >= 512 else 3 if len(lengths) < 16 else 2
        return super()._with_rows(lengths, context, starts).but(lengths={"tokens": tokens})

    def case(self, name: str, recipe: Recipe, **options: Any) -> Case:
        """No row may read a page that another one writes."""
        if recipe.layouts.get("page_table") is kinds.broadcast_rows:
            recipe = recipe.but(layouts={"page_table": kinds.contiguous})
        return super().case(name, recipe, **options)

    def own_cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        yield from super().own_cases(limits)
        size = self.parameters.page_size
        across = self._with_rows([size - 3, -4], 3 * size).but(lengths={"tokens": MOST_TOKENS})
        yield self.case("new tokens on two pages", across)
        yield self.case("more new tokens than a window", across.but(scalars={"window": 5}))
        missing = {"page_table": kinds.listed(-1, 1, 2, 3, 4, 5)}
        yield self.case("new tokens without a page", across.but(values=missing))

    def own_promises(self) -> Iterator[Promise]:
        yield from super().own_promises()
        yield Promise("too many new tokens are refused", self._too_many, everywhere=False)

    def _too_many(self, module: Implementation, tensors: Tensors) -> None:
        recipe = self.recipe(1).but(lengths={"tokens": MOST_TOKENS + 1})
        expect_refusal("qkv", module.run, recipe.arguments(tensors))
