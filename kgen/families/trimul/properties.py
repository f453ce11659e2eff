"""The properties of a TriMul beyond right values and what its signatures say."""

from collections.abc import Iterator
from typing import Any

import torch

from kgen.families.trimul.parameters import TriMulParameters
from kgen.families.trimul.reference import Reference, tolerance
from kgen.kit.compare import MismatchError, expect_close, expect_same_bits
from kgen.kit.derived import SignatureHarness
from kgen.kit.harness import Implementation, Promise, Reach
from kgen.kit.tensors import Tensors


class TriMulProperties:
    def __init__(self, parameters: TriMulParameters, harness: SignatureHarness) -> None:
        self._parameters, self._harness = parameters, harness

    def all(self) -> Iterator[Promise]:
        if self._parameters.is_competition_form:
            yield Promise("custom_kernel is run", self._custom_kernel)
        yield Promise("torch's precision flags change nothing", self._flags, Reach.GPU)
        yield Promise("memory stays within its bounds", self._memory, Reach.GPU)
        yield Promise("past 2^31 elements", self._long_protein, Reach.THOROUGH)

    def _make(self, tensors: Tensors, n: int) -> dict[str, Any]:
        return self._harness.recipe(n).arguments(tensors)

    def _custom_kernel(self, module: Implementation, tensors: Tensors) -> None:
        x, mask, weights = self._make(tensors, 2).values()
        config = {"dim": self._parameters.dim, "hidden_dim": self._parameters.hidden_dim}
        got = module.custom_kernel((x, mask, weights, config))
        expect_same_bits(got, module.run(x, mask, weights), "custom_kernel")

    def _flags(self, module: Implementation, tensors: Tensors) -> None:
        arguments = self._make(tensors, 200)
        expected = module.run(**arguments)
        matmul = torch.backends.cuda.matmul
        before = matmul.allow_tf32, matmul.allow_fp16_accumulation
        matmul.allow_tf32 = matmul.allow_fp16_accumulation = True
        try:
            with torch.autocast("cuda", torch.bfloat16):
                expect_same_bits(module.run(**arguments), expected, "with the flags set")
            if not matmul.allow_fp16_accumulation:
                raise MismatchError("the call left allow_fp16_accumulation changed")
        finally:
            matmul.allow_tf32, matmul.allow_fp16_accumulation = before

    def _memory(self, module: Implementation, tensors: Tensors) -> None:
        p, n = self._parameters, 256
        x, mask, weights = self._make(tensors, n).values()
        packed = module.pack(weights)
        module.run(x, mask, packed)  # cuBLAS takes its workspace once
        for low_memory, most in ((False, 4), (True, 1.5)):
            torch.cuda.reset_peak_memory_stats()
            y = module.run(x, mask, packed, low_memory=low_memory)
            extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            del y
            held = extra / (n * n * p.hidden_dim * p.compute_dtype.itemsize)
            if held > most:
                raise MismatchError(f"with {low_memory=} it held {held:.2f} tensors, not {most}")

    def _long_protein(self, module: Implementation, tensors: Tensors) -> None:
        """N is such that a single intermediate passes 2^31 elements, if this GPU can hold it."""
        p = self._parameters
        n = int((2**31 / max(p.dim, p.hidden_dim)) ** 0.5) + 1
        weights = self._make(tensors, 1)["weights"]
        generator = torch.Generator(tensors.device).manual_seed(tensors.seed)
        x = torch.empty(1, n, n, p.dim, dtype=weights["norm.weight"].dtype, device=tensors.device)
        x.normal_(generator=generator)
        mask = torch.rand(1, n, n, generator=generator, device=tensors.device) < 0.9
        picked = [*range(0, n, n // 14), n - 1]
        own, truth = (
            Reference(p).sample(x, mask, weights, picked, dtype)
            for dtype in (torch.float32, torch.float64)
        )
        for low_memory in (False, True):
            got = module.run(x, mask, weights, low_memory=low_memory)[:, picked][:, :, picked]
            expect_close(f"y with {low_memory=}", got, own.to(x.dtype), truth, tolerance(p))
