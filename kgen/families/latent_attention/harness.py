"""Caches and indices that make sense together, and the cases that a signature cannot know."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from kgen.families.latent_attention.parameters import LatentParameters
from kgen.families.latent_attention.reference import Builtin, Reference
from kgen.kit import attention, far_rows
from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size
from kgen.kit.compare import expect_same_bits
from kgen.kit.derived import Recipe
from kgen.kit.harness import Case, Implementation, Promise, Reach
from kgen.kit.tensors import Tensors

_CACHES = ("latent_cache", "rope_cache")


class LatentHarness(attention.StepHarness):
    parameters: LatentParameters
    bench_sizes = ((1, 512), (16, 2048), (1, 32_768), (64, 4096))
    sample_sizes = ((1, 70), (5, 300), (33, 40))
    racing_size = (40, 1000)
    normal_size = (2, 140)
    longest_tested = 150

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        return {"torch, the attention alone": Builtin(self.parameters)}

    def own_cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        size, rows = self.parameters.page_size, self._with_rows
        yield self.case("rows of no token and of one", rows([150, 0, 1, 65], 150), everywhere=True)
        yield self.case("no cache", rows([0, 0], 0))
        # A GPU has programs for one split of these, and for more splits than are mixed at once.
        yield self.case("one long row among many", rows([200, *[1] * 66], 200), compiled=False)
        yield self.case("a long row", rows([1100], 1100), compiled=False)
        unwritten = dict.fromkeys(_CACHES, attention.nan_from(8))
        yield self.case("NaN beyond the rows", rows([9, 5], 40).but(values=unwritten))
        strays = {"starts": kinds.listed(-5, 2**30, 3), "lengths": kinds.listed(2**30, 9, -1)}
        yield self.case("stray starts and lengths", rows([9] * 3, 20).but(values=strays))
        if size:
            for name, pages in {
                "shared pages": (5, 0, 3, 5, 0, 2),
                "pages outside the cache": (5, -1, 3, 2**30, 0, -7),
            }.items():
                table = {"page_table": kinds.listed(*pages)}
                yield self.case(name, rows([3 * size] * 2, 3 * size).but(values=table))

    def own_promises(self) -> Iterator[Promise]:
        far = self._far_pages if self.parameters.page_size else self._far_rows
        yield Promise("a cache past 2^31 elements", far, Reach.THOROUGH)

    def _with_rows(self, lengths: Sequence[int], context: int, starts: bool = False) -> Recipe:
        p, batch = self.parameters, len(lengths)
        entries = -(-context // (p.page_size or 1))
        axes = {"batch": batch, "capacity": context, "entries": entries, "pages": batch * entries}
        values = {
            "starts": kinds.listed(*(row * starts for row in range(batch))),
            "lengths": kinds.listed(*lengths),
            "page_table": kinds.shuffled,
            "query_scales": kinds.normal(mean=1.0, scale=0.2),
            "kv_up": kinds.normal(scale=p.kv_rank**-0.5),
            "A": kinds.normal(scale=p.kv_rank**-0.5),
            "B": kinds.normal(scale=max(p.lora_rank, 1) ** -0.5),
        }
        return Recipe(p.signature, {**p.signature.sizes, **axes, "table": 50}, values)

    def _far_rows(self, module: Implementation, tensors: Tensors) -> None:
        """Few rows would take other tiles, so these are repeated at first."""
        recipe = self._with_rows([9] * far_rows.PERIOD, 512)
        arguments, declared = recipe.arguments(tensors), recipe.signature.tensors.items()
        by_row = [name for name, tensor in declared if tensor.shapes[0][0].name == "batch"]
        arguments |= {name: torch.cat([arguments[name]] * 20) for name in by_row}
        far_rows.expect_same_to_the_end(module.run, arguments, by_row)

    def _far_pages(self, module: Implementation, tensors: Tensors) -> None:
        near = self.recipe(2).arguments(tensors)
        far = attention.with_far_pages(near, "page_table", _CACHES)
        expect_same_bits(module.run(**far), module.run(**near), "pages far into the cache")
