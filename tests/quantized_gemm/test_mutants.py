import pytest
from mutation import Mutant, assert_caught, assert_passes_on_every_seed

PLAIN = {"family": "quantized_gemm", "n": 40, "k": 256, "weights": "int4", "targets": []}
GPTQ = PLAIN | {"zero_points": True, "act_order": True}
BLOCKS = PLAIN | {"n": 200, "weights": "fp8", "scale_rows": 128}
ROUNDED = BLOCKS | {"fp8_activations": True, "targets": ["h100"]}
PASSED_ON = ROUNDED | {"n": 512, "epilogue": "silu_mul", "fp8_output": True, "targets": []}

MUTANTS = {
    "another nibble order in tiles": Mutant(
        PLAIN, {"tl.join(block, odd)": "tl.join(odd, block)"}, "error"
    ),
    "another nibble order at one row": Mutant(
        PLAIN, {"columns = slices[index]": "columns = slices[index ^ 1]"}, "error"
    ),
    "a middle of 7": Mutant(PLAIN, {"-(2 ** (BITS - 1)) *": "(1 - 2 ** (BITS - 1)) *"}, "error"),
    "zero points one too low": Mutant(
        GPTQ, {"zeros.to(DTYPE) *": "(zeros - 1).to(DTYPE) *"}, "error"
    ),
    "the first group's scale in tiles": Mutant(
        PLAIN, {"group = first + tl.arange": "group = tl.arange"}, "error"
    ),
    "groups twice as long at one row": Mutant(
        PLAIN, {"vector // (GROUP // VECTOR)": "vector // (2 * GROUP // VECTOR)"}, "error"
    ),
    "an ignored order": Mutant(
        GPTQ, {"tl.where(source >= 0, source, K)": "tl.where(source >= 0, column, K)"}, "error"
    ),
    "a block size guessed from the shapes": Mutant(
        BLOCKS, {"row // SCALE_ROWS": "row // 100"}, "error"
    ),
    "a scale that lost its sign": Mutant(
        BLOCKS, {"block * scales.to(tl.float32)": "block * tl.abs(scales)"}, "error"
    ),
    "a row's stale scale on the FP8 cores": Mutant(
        ROUNDED, {"a_scales + step + 1,": "a_scales + step,"}, "error"
    ),
    "a result that is cut off, not rounded": Mutant(
        PASSED_ON, {" + 0x7FFFF + (bits >> 20 & 1))": ")"}, "error"
    ),
    "a result's scale in the wrong group": Mutant(
        PASSED_ON, {"row, column // 128, OUT": "row, column // 128 ^ 1, OUT"}, "error"
    ),
    "inputs that overflow FP8": Mutant(ROUNDED, {"(largest + 0x1FFFFF)": "largest"}, "error"),
}


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, interpreter_worker):
    assert_caught(mutant, write_kernel, interpreter_worker)


@pytest.mark.slow
@pytest.mark.parametrize("entry", [GPTQ, ROUNDED], ids=["GPTQ", "FP8"])
def test_the_intact_file_passes(entry, write_kernel, interpreter_worker):
    assert_passes_on_every_seed(write_kernel(**entry), interpreter_worker)
