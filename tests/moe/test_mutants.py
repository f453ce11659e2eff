"""The traps of a mixture of experts, each put into a file for the verifier to find."""

import pytest
from mutation import Mutant, assert_caught

SIZES = {"hidden_size": 64, "intermediate_size": 32, "experts": 5, "top_k": 3}
PLAIN = {"family": "moe", **SIZES, "targets": []}
SHARED = PLAIN | {"shared_expert": True, "renormalize": True}
MANY = SHARED | {"experts": 130}
INT4 = PLAIN | {"weights": "int4", "group_size": 32, "zero_points": True}
FP8 = PLAIN | {"weights": "fp8", "group_size": 32, "scale_rows": 32}
ORDERED = INT4 | {"act_order": True}
TWO_GROUPS = INT4 | {"intermediate_size": 64, "group_size": 64, "down_group_size": 32}
ERROR = "error"

MUTANTS = {
    "gate and up swapped": Mutant(
        PLAIN, {"_activated(gate, up).r": "_activated(up, gate).r"}, ERROR
    ),
    "scores are not renormalized": Mutant(SHARED, {"scores /= tl.sum": "_ = tl.sum"}, ERROR),
    "the shared expert's gate is an expert's": Mutant(
        SHARED, {"(EXPERTS + 1) + EXPERTS": "(EXPERTS + 1)"}, ERROR
    ),
    "negative logits rank highest": Mutant(MANY, {"0, -bits,": "0, 2**16 - bits,"}, ERROR),
    "a short last tile has no program": Mutant(
        PLAIN, {"(busy + (rows - busy) // tile.block_m)": "(1 + rows // tile.block_m)"}, "differ"
    ),
    "a wrong nibble order": Mutant(
        INT4, {"= _field(words, zeros, 0,": "= _field(words, zeros, 2,"}, ERROR
    ),
    "a zero point off by one": Mutant(
        INT4, {"zeros.to(DTYPE) *": "(zeros.to(DTYPE) + 1) *"}, ERROR
    ),
    "one group for a whole row": Mutant(
        INT4, {"vector // (GROUP // VECTOR)": "vector // 64"}, ERROR
    ),
    "a neighbouring block's scale": Mutant(FP8, {"int64) // 32 *": "int64) // 64 *"}, ERROR),
    "the first expert's order": Mutant(ORDERED, {"order_ptr += tl.load": "_ = tl.load"}, ERROR),
    "the gate's order for grouped tokens' up": Mutant(
        ORDERED, {"_product(x_ptr + HIDDEN": "_product(x_ptr"}, "order, shape 2"
    ),
    "gate_up's groups in down": Mutant(
        TWO_GROUPS,
        {"vector, INTERMEDIATE, DOWN_GROUP": "vector, INTERMEDIATE, GATE_UP_GROUP"},
        ERROR,
    ),
}
# Only the last cases find these.
SLOW_MUTANTS = {
    "the last of equal logits wins": Mutant(
        PLAIN,
        {"tl.min(tl.where(is_best, expert, EXPERTS)": "tl.max(tl.where(is_best, expert, -1)"},
        "tied logits",
    ),
    "a NaN has no rank": Mutant(
        PLAIN,
        {"keys = tl.where(exists, ": "keys = tl.where(exists & (logits == logits), "},
        "NaN in all logits",
    ),
    "a softmax without its maximum": Mutant(
        PLAIN, {"logits - tl.max(logits, axis=1, keep_dims=True)": "logits"}, "far below zero"
    ),
    "the gate's order for a few tokens' up": Mutant(
        ORDERED, {"_load_inputs(x_ptr + HIDDEN": "_load_inputs(x_ptr"}, "two orders"
    ),
    "a long list starts again": Mutant(PLAIN, {"count += ": "count = "}, "several tiles"),
}


@pytest.mark.parametrize(
    "mutant",
    [
        *(pytest.param(mutant, id=name) for name, mutant in MUTANTS.items()),
        *(pytest.param(m, id=name, marks=pytest.mark.slow) for name, m in SLOW_MUTANTS.items()),
    ],
)
def test_a_mutant_is_caught(mutant, write_kernel, interpreter_worker):
    assert_caught(mutant, write_kernel, interpreter_worker)
