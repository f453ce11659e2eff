"""The traps of a recurrent state, each put into a file for the case that should find it."""

import pytest
from support import edit

from kgen.kit.compare import MismatchError
from kgen.runtime import loader
from kgen.verify import cases

ENTRY = {"key_heads": 1, "value_heads": 2, "key_dim": 16, "value_dim": 16}
SERIES = """    inverse, power = tl.where(row == column, 1.0, lower.to(tl.float32)), lower
    for _ in tl.static_range(1, LEVELS):
        power = tl.dot(power.to(tl.float16), power.to(tl.float16))
        inverse = tl.dot(inverse.to(tl.float16), power.to(tl.float16), inverse)
    return inverse
"""
MUTANTS = {
    "a first token over NaN": ("cell, past > 0, 0.0)", "cell, is_real, 0.0)"),
    "the first tokens": ("channel, past >= age, 0.0)", "channel, past > age, 0.0)"),
    "stray slots and lengths": (" & (length > 0)", ""),
    "a large a": ("_softplus(a.to(tl.float32) + bias)", "tl.log(1 + tl.exp(a + bias))"),
    "prefill: first tokens over NaN": ("(seen < 0) & (seen >= -span.past)", "seen < 0"),
    "prefill: NaN in the gaps": ("0.0, is_gap[:, None])", "0.0, is_gap[:, None] & (first == 0))"),
    "prefill: a long ring": ("span.count - ring, 0)", "span.count - TAPS, 0)"),
    "prefill: normal": ("state * decay[:, None]", "state * (decay * decay)[:, None]"),
    "prefill: a strong decay": (
        "tl.minimum(total[:, None] - origin[None, :], 0.0)",
        "total[:, None] - origin[None, :]",
    ),
    "prefill: the same key again and again": ("    return inverse\n", SERIES),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name, write_kernel, device):
    kernel = write_kernel("gated_delta_net", **ENTRY)
    edit(kernel.path, *MUTANTS[name])
    harness = kernel.spec.family.harness(kernel.spec.parameters)
    (case,) = (case for case in harness.cases([]) if case.name == name)
    expected = cases.expect(case, harness.reference(), device, 0)
    with pytest.raises(MismatchError):
        cases.check(case, loader.load_file(kernel.path), expected, device, 0)
