"""The Pairformer's families share their float32 products on the tensor cores."""

import pytest

from kgen.kit import targets
from kgen.verify.job import Job, Options, perform
from kgen.verify.report import Check


@pytest.mark.parametrize("family", ["trimul", "triangle_attention", "transition"])
def test_split_products_fit_blackwells_tensor_memory(family, write_kernel, compiler_worker):
    kernel = write_kernel(family, dtype="fp32", compute_dtype="fp32")
    job = Job(kernel, "compiled", targets.PORTABLE, Options(only="normal"), "sm_100")
    checks = [event for event in compiler_worker.stream(perform, job) if isinstance(event, Check)]
    assert [(check.status, check.detail) for check in checks] == [("passed", "")]


@pytest.mark.parametrize("family", ["trimul", "triangle_attention", "transition"])
def test_float32_products_are_split_unless_that_is_turned_off(family, write_kernel):
    exact = {"dtype": "fp32", "compute_dtype": "fp32"}
    assert "bf16x6" in write_kernel(family, **exact).path.read_text()
    assert "bf16x6" not in write_kernel(family, **exact, split_products=False).path.read_text()
