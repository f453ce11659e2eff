"""Every branch of the gated delta net's templates is well formatted, and verifies."""

from itertools import product

import pytest
from support import assert_keeps_its_contract, assert_passes_ruff, assert_refused, edit

from kgen.kit.compare import MismatchError
from kgen.kit.tensors import Tensors
from kgen.runtime import loader
from kgen.verify import cases

SMALL = {"family": "gated_delta_net", "key_heads": 1, "value_heads": 2, "key_dim": 16}
SLOW_VARIANTS = {
    "three on each, interleaved": SMALL
    | {
        "key_heads": 2,
        "value_heads": 6,
        "key_dim": 64,
        "value_dim": 32,
        "taps": 3,
        "layout": "interleaved",
        "dtype": "fp16",
        "tile": {"block_v": 16},
    },
    "float32": SMALL | {"value_heads": 1, "key_dim": 128, "dtype": "fp32", "early_loads": True},
    "drafts": SMALL | {"value_dim": 32, "early_loads": True, "drafts": True},
}


def test_keeps_its_contract(write_kernel, device):
    assert_keeps_its_contract(write_kernel(**SMALL, value_dim=16), device)


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("entry", SLOW_VARIANTS.values(), ids=SLOW_VARIANTS)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry))


@pytest.mark.parametrize("size", [3, (2, 70)])
def test_the_benchmarks_peer_computes_the_same(size, write_kernel, device):
    spec = write_kernel(**SMALL, value_dim=16, dtype="fp32").spec
    harness, results = spec.family.harness(spec.parameters), []
    for implementation in (harness.peers()["torch"], harness.reference()):
        tensors = Tensors(device)
        y = harness.sample(size).prepare(implementation, tensors)()
        results.append([y, *(tensors.made[n].guarded.tensor for n in ("conv_state", "state"))])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() < 1e-5 * expected.norm()


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    sizes = [{"key_heads": 128, "value_heads": 256, "key_dim": 128}, {"value_dim": 16}]
    gpus = [{"targets": [], "layout": "interleaved"}, {"early_loads": True}]
    dtypes = [{"dtype": "fp32"}, {"dtype": "fp16"}, {}]
    for number, tables in enumerate(product([SMALL], sizes, gpus, dtypes)):
        entry = {key: value for table in tables for key, value in table.items()}
        write_kernel(name=f"k{number}", **entry)
    assert_passes_ruff(tmp_path)


def test_value_heads_are_a_multiple_of_the_key_heads(kgen):
    result = kgen("render", "gated_delta_net", "--key-heads", 2, "--value-heads", 3)
    assert_refused(result, "value_heads", "multiple")


@pytest.mark.parametrize("seed", [7, 27])
def test_a_states_vanishing_rows_raise_no_alarm_but_a_wrong_state_does(seed, write_kernel, device):
    kernel = write_kernel("gated_delta_net", key_heads=2, value_heads=4)
    harness = kernel.spec.family.harness(kernel.spec.parameters)
    (case,) = (case for case in harness.cases([]) if case.name == "prefill: large values")
    expected = cases.expect(case, harness.reference(), device, seed)
    cases.check(case, loader.load_file(kernel.path), expected, device, seed)
    edit(kernel.path, "_to_fragments(state,", "_to_fragments(state * 1.02,")
    with pytest.raises(MismatchError):
        cases.check(case, loader.load_file(kernel.path), expected, device, seed)
