"""The traps of checking drafts, each put into a file for one of its cases to find."""

import pytest
from mutation import assert_a_case_tells
from support import assert_passes_ruff

SAMPLING = {"family": "sampling", "vocab_size": 20}
ATTENTION = {"family": "decode_attention", "heads": 1, "head_dim": 16, "rope": "halves"}
ATTENTION |= {"append": True, "page_size": 16, "page_table": True, "early_loads": True}
DELTA_NET = {"family": "gated_delta_net", "key_heads": 1, "value_heads": 2, "key_dim": 16}
DELTA_NET |= {"value_dim": 16, "early_loads": True}
TRAPS = {
    "a rejection draws from p": (SAMPLING, "the largest excess wins", "p - q, p)", "p, p)"),
    "q does not count": (SAMPLING, "the largest excess wins", "uniform * q < p", "uniform < p"),
    "no excess is left": (SAMPLING, "a rejection where q equals p", "noise, p - 1)", "noise, 0.0)"),
    "only a first block": (SAMPLING, "long runs of drafts", "(0, length, BLOCK)", "(0, 1, BLOCK)"),
    "one position for all keys": (
        ATTENTION,
        "normal",
        "ptr + source), 0)",
        "ptr + number + 0 * source), 0)",
    ),
    "new keys before the window": (
        ATTENTION,
        "a window of one",
        "- age >= row.first",
        "- age >= 0",
    ),
    "a state for the last token only": (
        DELTA_NET,
        "steps: normal",
        "state, is_real)\n        y",
        "state, is_real & (index == tokens - 1))\n        y",
    ),
}


@pytest.mark.parametrize(("entry", "case", "old", "new"), TRAPS.values(), ids=TRAPS)
def test_a_case_tells(entry, case, old, new, write_kernel, device):
    kernel = write_kernel(**entry, drafts=True)
    assert_passes_ruff(kernel.path)
    assert_a_case_tells(kernel, device, case, old, new)


def test_the_delta_nets_steps_compile_for_every_gpu(write_kernel, assert_verifies):
    """It is not marked `kernels`, so CI does this on the oldest Triton too."""
    assert_verifies(write_kernel(**DELTA_NET, drafts=True), only="steps: normal")
