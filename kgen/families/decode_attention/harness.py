"""Caches and indices that make sense together, and the cases that a signature cannot know."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kgen.families.decode_attention.parameters import AttentionParameters
from kgen.families.decode_attention.reference import Builtin, Reference
from kgen.kit import attention, far_rows
from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size
from kgen.kit.compare import expect_same_bits
from kgen.kit.derived import Recipe
from kgen.kit.harness import Case, Implementation, Promise, Reach
from kgen.kit.refusals import expect_refusal
from kgen.kit.tensors import Tensors


class AttentionHarness(attention.StepHarness):
    parameters: AttentionParameters
    bench_sizes = ((1, 512), (16, 512), (1, 32_768), (64, 2048))
    sample_sizes = ((1, 70), (5, 300), (2, 4200))
    normal_size = (2, 333)
    longest_tested = 300

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        return {"torch": Builtin(self.parameters)}

    def _with_rows(self, lengths: Sequence[int], context: int, starts: bool = False) -> Recipe:
        p, batch = self.parameters, len(lengths)
        page_size = p.page_size or 1
        pages, counts = batch * -(-context // page_size), [-(-n // page_size) for n in lengths]
        axes = {"batch": batch, "capacity": context, "pages": pages, "entries": pages, "table": 50}
        axes |= {"entries": -(-context // page_size)} if p.page_table else {}
        values = {
            "starts": kinds.listed(*(row * starts for row in range(batch))),
            "lengths": kinds.listed(*lengths),
            "kv_indptr": kinds.listed(*(sum(counts[:row]) for row in range(batch + 1))),
            **dict.fromkeys(("kv_indices", "page_table"), kinds.shuffled),
            "kv_last_page_len": kinds.listed(*((n - 1) % page_size + 1 for n in lengths)),
            "query_scales": kinds.normal(mean=1.0, scale=0.2),
        }
        return Recipe(p.signature, {**p.signature.sizes, **axes}, values)

    def own_cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        p, rows = self.parameters, self._with_rows
        ragged = rows([150, 0, 1, 65], 150)
        yield self.case("rows of no token and of one", ragged, everywhere=True)
        yield self.case("a window", ragged.but(scalars={"window": 70}))
        yield self.case("a window of one", ragged.but(scalars={"window": 1}))
        yield self.case("a soft cap", ragged.but(scalars={"soft_cap": 1.5}))
        yield self.case("no cache", rows([0, 0], 0))
        # A GPU has programs for one split of these, and for more splits than are mixed at once.
        many = rows([290, *[1] * (528 // p.kv_heads)], 290)
        yield self.case("one long row among many", many, compiled=False)
        yield replace(self.case("a long row", rows([4300], 4300)), compiled=False)
        if p.paged:
            some = rows([4 * p.page_size] * 2, 4 * p.page_size)
            for name, pages in {
                "shared pages": (5, 0, 5, 3, 5, 0, 2, 7),
                "pages outside the cache": (5, -1, 8, 3, 2**30, 0, 2, -7),
            }.items():
                yield self.case(name, some.but(values={self._pages: kinds.listed(*pages)}))
            if p.page_table:
                strays = {"lengths": kinds.listed(2**30, -1)}
                yield self.case("stray lengths", some.but(values=strays))
        else:
            yield self.case("a cache that has wrapped around", rows([451, 150, 151], 150))
            unwritten = dict.fromkeys(
                ("k_cache", "v_cache"), attention.nan_from(70 - p.append, axis=2)
            )
            yield self.case("NaN beyond the rows", rows([70, 5], 150).but(values=unwritten))
            strays = {"starts": kinds.listed(-5, 2**30, 3), "lengths": kinds.listed(9, 9, -1)}
            yield self.case("stray starts and lengths", rows([9] * 3, 20).but(values=strays))

    def own_promises(self) -> Iterator[Promise]:
        yield Promise("a negative window or soft cap is refused", self._negative_options)
        far = self._far_pages if self.parameters.paged else self._far_rows
        yield Promise("a cache past 2^31 elements", far, Reach.THOROUGH)

    @property
    def _pages(self) -> str:
        """The argument that lists them."""
        return "page_table" if self.parameters.page_table else "kv_indices"

    def _negative_options(self, module: Implementation, tensors: Tensors) -> None:
        arguments = self.recipe(2).arguments(tensors)
        for name in ("window", "soft_cap"):
            expect_refusal(name, module.run, arguments | {name: -1})

    def _far_rows(self, module: Implementation, tensors: Tensors) -> None:
        """They are too short to split, so a large batch sums them in the same order."""
        recipe = self.recipe((far_rows.PERIOD, 16))
        declared = recipe.signature.tensors.items()
        by_row = [name for name, tensor in declared if tensor.shapes[0][0].name == "batch"]
        far_rows.expect_same_to_the_end(module.run, recipe.arguments(tensors), by_row)

    def _far_pages(self, module: Implementation, tensors: Tensors) -> None:
        near = self.recipe(2).arguments(tensors)
        far = attention.with_far_pages(near, self._pages, ("k_cache", "v_cache"))
        expect_same_bits(module.run(**far), module.run(**near), "pages far into the cache")
