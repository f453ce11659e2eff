import pytest
from mutation import Mutant, assert_caught, assert_passes_on_every_seed

PLAIN = {"family": "gemm", "n": 72, "k": 200, "bias": True, "targets": []}
SPLIT = PLAIN | {"k": 520, "tile": {"split_k": 2}}
FOUR_PARTS = PLAIN | {"parts": 4}
FULL_SIZE = {"family": "gemm", "n": 4096, "k": 4096}
STORE = "column, N), acc, mask)"
BIAS = "    acc += tl.load(bias_ptr"

MUTANTS = {
    "a dropped mask along K": Mutant(
        PLAIN, {"mask &= column < K.value - k": "pass"}, "out-of-bounds"
    ),
    "an unwritten last column": Mutant(
        PLAIN, {STORE: "column, N), acc, mask & (column < N - 1))"}, "is nan"
    ),
    "a write past the end": Mutant(
        PLAIN, {"row0) & (row < end_row)": "row0)"}, "out-of-bounds store"
    ),
    "a skipped tail of K": Mutant(PLAIN, {"(K + BLOCK_K - 1) //": "K //"}, "error"),
    "an ignored row stride": Mutant(PLAIN, {"* strides[0] +": "* WIDTH +"}, "strided"),
    "an ignored stride along K": Mutant(
        PLAIN, {"tl.int64) * stride,": "tl.int64),"}, "padded rows"
    ),
    "float16 accumulation": Mutant(
        SPLIT,
        {"tl.dot(a, b.T, acc)": "tl.dot(a, b.T, acc).to(tl.float16).to(tl.float32)"},
        "RMS error",
    ),
    "a rounding before the bias": Mutant(
        PLAIN, {BIAS: "    acc = acc.to(tl.float16).to(tl.float32)\n" + BIAS}, "RMS error"
    ),
    "TF32 for float32": Mutant(PLAIN | {"dtype": "fp32"}, {'"ieee"': '"tf32"'}, "error"),
    "0.5% too large in float16": Mutant(PLAIN, {STORE: "column, N), 1.005 * acc, mask)"}, "error"),
    "a lost split-K part": Mutant(
        SPLIT, {"static_range(SPLIT_K)": "static_range(1, SPLIT_K)"}, "error"
    ),
    "a fault in the last bucket only": Mutant(
        PLAIN, {"_dot(a, b, acc, SWAP)": "_dot(a, b, acc, SWAP) + (BLOCK_M == 128)"}, "129 rows"
    ),
    "a fault in one middle bucket of a large file": Mutant(
        FULL_SIZE,
        {"tensors = (A, ": "tensors = (2 * A if 16 < rows <= 32 else A, "},
        "17 rows",
    ),
    "the third weight for the fourth": Mutant(
        FOUR_PARTS, {"b2_ptr, b3_ptr), b_strides": "b2_ptr, b2_ptr), b_strides"}, "in parts of"
    ),
    "a modified input": Mutant(
        PLAIN,
        {"    if result is not out": "    B[0][-1, -1] = 0\n    if result is not out"},
        "modified input",
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, interpreter_worker):
    assert_caught(mutant, write_kernel, interpreter_worker)


@pytest.mark.slow
def test_the_intact_file_passes(write_kernel, interpreter_worker):
    assert_passes_on_every_seed(write_kernel(**SPLIT), interpreter_worker)
