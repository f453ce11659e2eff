import pytest
from mutation import Mutant, assert_caught, assert_passes_on_every_seed

PLAIN = {"family": "gemm", "n": 72, "k": 200, "bias": True, "targets": []}
SPLIT = PLAIN | {"k": 520, "tile": {"split_k": 2}}
FULL_SIZE = {"family": "gemm", "n": 4096, "k": 4096}
STORE = "column, N), total, mask)"
BIAS = "    total += tl.load(bias_ptr"

MUTANTS = {
    "a dropped mask along K": Mutant(
        PLAIN, {"mask & (column < K.value - k)": "mask"}, "out-of-bounds"
    ),
    "an unwritten last column": Mutant(
        PLAIN, {STORE: "column, N), total, mask & (column < N - 1))"}, "is nan"
    ),
    "a write past the end": Mutant(PLAIN, {" & (row < end_row) & ": " & "}, "out-of-bounds store"),
    "a skipped tail of K": Mutant(PLAIN, {"(K + BLOCK_K - 1) //": "K //"}, "error"),
    "an ignored row stride": Mutant(PLAIN, {"* strides[0] +": "* WIDTH +"}, "padded rows"),
    "an ignored stride along K": Mutant(
        PLAIN, {"tl.int64) * stride\n": "tl.int64)\n"}, "transposed"
    ),
    "float16 accumulation": Mutant(
        SPLIT,
        {"tl.dot(a, b.T, total)": "tl.dot(a, b.T, total).to(tl.float16).to(tl.float32)"},
        "RMS error",
    ),
    "a rounding before the bias": Mutant(
        PLAIN, {BIAS: "    total = total.to(tl.float16).to(tl.float32)\n" + BIAS}, "RMS error"
    ),
    "TF32 for float32": Mutant(PLAIN | {"dtype": "fp32"}, {'"ieee"': '"tf32"'}, "error"),
    "0.5% too large in float16": Mutant(
        PLAIN, {STORE: "column, N), 1.005 * total, mask)"}, "error"
    ),
    "a lost split-K part": Mutant(
        SPLIT, {"static_range(SPLIT_K)": "static_range(1, SPLIT_K)"}, "error"
    ),
    "a fault in the last bucket only": Mutant(
        PLAIN, {"a, b, total, SWAP)\n": "a, b, total, SWAP) + (BLOCK_M == 128)\n"}, "129 rows"
    ),
    "a fault in one middle bucket of a large file": Mutant(
        FULL_SIZE,
        {"(A, B, result)\n": "(A, 2 * B if 16 < rows <= 32 else B, result)\n"},
        "17 rows",
    ),
    "a modified input": Mutant(
        PLAIN, {"    return result\n": "    B[-1, -1] = 0\n    return result\n"}, "modified input"
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, interpreter_worker):
    assert_caught(mutant, write_kernel, interpreter_worker)


@pytest.mark.slow
def test_the_intact_file_passes(write_kernel, interpreter_worker):
    assert_passes_on_every_seed(write_kernel(**SPLIT), interpreter_worker)
