"""The traps of a decode step, each put into a file for the verifier to find."""

import pytest
from mutation import Mutant, assert_caught
from support import edit

from kgen.verify.job import Options

HEADS = {"heads": 4, "kv_heads": 2, "head_dim": 16, "targets": []}
FUSED = HEADS | {"family": "decode_attention", "append": True, "rope": "halves"}
GATED = FUSED | {"output_gate": True}
PAGED = HEADS | {"family": "decode_attention", "page_size": 4}
ERROR, DIFFER = "error", "differ"

TABLE = PAGED | {"page_size": 16, "page_table": True}

MUTANTS = {
    "a block's tokens before the window": Mutant(TABLE, {" & (token >= row.first)": ""}, ERROR),
    "one position for all rows": Mutant(FUSED, {"positions_ptr + number": "positions_ptr"}, ERROR),
    "the new token is not seen": Mutant(
        FUSED, {"total = tl.where(is_ours,": "total = tl.where(False,"}, ERROR
    ),
    "left padding is seen": Mutant(FUSED, {"tl.load(starts_ptr + number)": "0"}, ERROR),
    "a window one too long": Mutant(
        FUSED, {"tl.minimum(window, capacity)": "tl.minimum(window + 1, capacity)"}, ERROR
    ),
    "values past the length are read": Mutant(
        FUSED,
        {"exists, 0.0)\n    return keys": "slot < row.capacity, 0.0)\n    return keys"},
        DIFFER,
    ),
    "an empty row is NaN": Mutant(
        FUSED, {"acc /= tl.where(total == 0, 1.0, total)": "acc /= total"}, DIFFER
    ),
    "a query for a gate": Mutant(GATED, {"(2 * head + 1) *": "2 * head *"}, ERROR),
    "a gate for a query": Mutant(GATED, {"sin_ptr, 2 * HEAD_DIM)": "sin_ptr)"}, ERROR),
    "only splits are gated": Mutant(GATED, {"if splits == 1:": "if splits == 0:"}, ERROR),
    "splits are gated twice": Mutant(GATED, {"if splits == 1:": "if splits >= 1:"}, ERROR),
    "one row's gates for all": Mutant(GATED, {" + head // HEADS * WIDTH": ""}, ERROR),
    "a page past the cache": Mutant(PAGED, {" & (page < row.pages)": ""}, "out-of-bounds"),
    "a natural logarithm": Mutant(
        PAGED, {"head, running_max + tl.log2(total)": "head, running_max + tl.log(total)"}, ERROR
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, interpreter_worker):
    assert_caught(mutant, write_kernel, interpreter_worker)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("entry", "old", "new"),
    [
        (
            {"family": "gemm", "n": 16, "k": 32, "early_loads": True},
            "b = _load_weights(panels, 0)",
            "b = _load_weights(panels, 0) + tl.sum(_load(a_panel, 0))",
        ),
        (
            FUSED | {"early_loads": True, "targets": ["h100"]},
            "(positions_ptr + number), 0)",
            "(qkv_ptr).to(tl.int32), 0)",
        ),
    ],
)
def test_only_what_is_declared_may_be_loaded_before_the_wait(
    entry, old, new, write_kernel, verifier
):
    kernel = write_kernel(**entry)
    edit(kernel.path, old, new)
    if verifier.gpu:
        pytest.skip("this GPU's own tiles are run, and not compiled apart")
    details = [check.detail for check in verifier.verify(kernel, Options(only="normal")).failures]
    assert any("can reach a load before gdc_wait" in detail for detail in details)
