"""The properties of triangle attention beyond right values and what its signatures say."""

from collections.abc import Iterator

import torch

from kgen.families.triangle_attention.reference import Reference
from kgen.kit.compare import MismatchError, expect_close
from kgen.kit.derived import SignatureHarness
from kgen.kit.harness import Implementation, Promise, Reach
from kgen.kit.tensors import Tensors


class AttentionProperties:
    def __init__(self, harness: SignatureHarness) -> None:
        self._harness, self._parameters = harness, harness.parameters

    def all(self) -> Iterator[Promise]:
        yield Promise("memory stays within its bounds", self._memory, Reach.GPU)
        yield Promise("past 2^31 elements", self._long_protein, Reach.THOROUGH)

    def _memory(self, module: Implementation, tensors: Tensors) -> None:
        """q, k and v, and for each pair its bias and its mask. The allocator may round them up."""
        p, n = self._parameters, 512
        x, mask, weights = self._harness.recipe(n).arguments(tensors).values()
        packed, size = module.pack(weights), p.compute_dtype.itemsize
        for low_memory, share in ((False, 1), (True, 1 / 8)):
            torch.cuda.reset_peak_memory_stats()
            y = module.run(x, mask, packed, low_memory=low_memory)
            held = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            del y
            most = n * n * ((3 * share * p.padded_hidden + p.heads) * size + 4) + 2**22
            if held > most:
                raise MismatchError(f"with {low_memory=} it held {held:,} B, not {most:,.0f}")

    def _long_protein(self, module: Implementation, tensors: Tensors) -> None:
        """N is such that x or q alone passes 2^31 elements, if this GPU can hold it."""
        p, recipe = self._parameters, self._harness.recipe(1)
        n = int((2**31 / max(p.dim, p.padded_hidden)) ** 0.5) + 1
        weights = recipe.arguments(tensors)["weights"]
        generator = torch.Generator(tensors.device).manual_seed(tensors.seed)
        x = torch.empty(1, n, n, p.dim, dtype=weights["norm.weight"].dtype, device=tensors.device)
        x.normal_(generator=generator)
        mask = torch.rand(1, n, n, generator=generator, device=tensors.device) < 0.9
        picked, y = [0, n // 2, n - 1], module.run(x, mask, weights)
        if p.node == "ending":
            x, mask, y = x.transpose(1, 2), mask.mT, y.transpose(1, 2)
        own, truth = (
            Reference(p).some_rows(x, mask, weights, picked, dtype)
            for dtype in (torch.float32, torch.float64)
        )
        expect_close("y", y[:, picked], own.to(x.dtype), truth, self._harness.tolerance(recipe))
