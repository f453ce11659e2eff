"""Latent attention verifies, and each of its traps is found by the case that is meant to."""

import pytest
from mutation import assert_a_case_tells
from support import assert_refused

SMALL = {"family": "latent_attention", "heads": 2, "kv_rank": 16, "rope_dim": 16}
SMALL |= {"nope_dim": 12, "value_dim": 20, "page_size": 16, "query_scales": True}
VARIANTS = {
    "paged": SMALL,
    "contiguous": SMALL | {"page_size": 0, "rope": "halves", "dtype": "fp16", "early_loads": True},
    "two blocks of heads": SMALL
    | {"heads": 20, "kv_rank": 64, "dtype": "fp32", "query_scales": False},
    "lora": SMALL | {"lora_rank": 20, "lora_dtype": "fp32", "early_loads": True},
}
# Each has its case, and the edit.
MUTANTS = {
    "no turned key": ("normal", "tl.dot(keys, q_rope.T,", "tl.dot(keys * 0, q_rope.T,"),
    "the keys' rows for the values'": ("normal", "+ NOPE_DIM + value[:, None]", "+ value[:, None]"),
    "slots past a length are read": (
        "NaN beyond the rows",
        "RANK + rank), exists, 0.0)",
        "RANK + rank), (slot >= 0) & (member < 16), 0.0)",
    ),
    "splits weigh the same": (
        "a long row",
        "running_max + tl.log2(total), is_real",
        "total * 0, is_real",
    ),
}
LORA_MUTANTS = {
    "on the keys": ("tl.dot(q, update,", "tl.dot(q * 0, update,"),
    "its last ranks": ("tl.range(0, LORA_RANK, 16,", "tl.range(0, 16, 16,"),
}


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry))


@pytest.mark.kernels
@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, device):
    assert_a_case_tells(write_kernel(**SMALL), device, *mutant)


@pytest.mark.kernels
@pytest.mark.parametrize("edit", LORA_MUTANTS.values(), ids=LORA_MUTANTS)
def test_a_lost_lora_is_caught(edit, write_kernel, device):
    assert_a_case_tells(write_kernel(**VARIANTS["lora"]), device, "normal", *edit)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("--heads 2 --page-size 8", "page_size"),
        ("--heads 2 --kv-rank 48", "kv_rank"),
        ("--heads 2 --lora-dtype fp32", "lora_rank"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(options, word, kgen):
    assert_refused(kgen("render", "latent_attention", *options.split()), word)
