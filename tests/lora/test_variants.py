"""Every branch of the LoRA templates is well formatted and verifies, and its traps are found."""

from itertools import product

import pytest
from mutation import Mutant, assert_caught
from support import assert_keeps_its_contract, assert_passes_ruff, assert_refused

QKV = {"family": "lora", "k": 600, "rank": 5, "adapters": 3, "weight_dtype": "fp32"}
QKV |= {"prologue": "rmsnorm", "weight_offset": 1}
GATED = {"family": "lora", "k": 64, "rank": 16, "adapters": 2, "epilogue": "gelu_tanh_mul"}
PADDED = {"family": "lora", "k": 64, "rank": 8}
ONE = {"family": "lora", "k": 14336, "rank": 64, "dtype": "fp16"}
MUTANTS = {
    "one scale for all": Mutant(QKV, {"(scale0, scale1, scale2)": "(scale0,) * 3"}, "error"),
    "the last split is lost": Mutant(QKV, {"(split < SPLIT_K)": "(split < SPLIT_K - 1)"}, "error"),
    "up takes the gate's A": Mutant(GATED, {"(up, workspace, 1,": "(up, workspace, 0,"}, "error"),
}


@pytest.mark.kernels
@pytest.mark.parametrize("entry", [QKV, GATED, PADDED], ids=["q, k and v", "gated", "rank 8"])
def test_keeps_its_contract(entry, write_kernel, device):
    assert_keeps_its_contract(write_kernel(**entry), device)


@pytest.mark.slow
@pytest.mark.parametrize("entry", [QKV, GATED, PADDED, ONE, QKV | {"dtype": "fp32"}])
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry))


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name, write_kernel, interpreter_worker):
    assert_caught(MUTANTS[name], write_kernel, interpreter_worker)


def test_every_epilogue_passes_ruff(write_kernel, tmp_path):
    epilogues, prologues = ("silu_mul", "gelu_mul", "gelu_tanh_mul"), ("none", "rmsnorm")
    for epilogue, prologue, dtype in product(epilogues, prologues, ("fp32", "bf16")):
        write_kernel(**GATED | {"epilogue": epilogue, "prologue": prologue, "dtype": dtype})
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize(
    ("options", "word"), [("--epilogue silu_mul", "adapters"), ("--eps 0.1", "prologue")]
)
def test_parameters_that_contradict_each_other_are_refused(options, word, kgen):
    assert_refused(kgen("render", "lora", "--k", 8, "--rank", 2, *options.split()), word)
