"""What the constructor makes of a circuit, and what it says of a malformed one."""

import pytest
import torch

from kgen.families.circuit import building
from kgen.families.circuit.building import ONE, Unit
from kgen.families.circuit.edge_cases import edge_case_circuit
from kgen.families.circuit.parameters import CircuitParameters
from kgen.families.circuit.workload import random_circuit

DIMS = 100
PARAMETERS = CircuitParameters(hidden_size=DIMS, head_dim=8)


@pytest.fixture
def module(load_kernel):
    return load_kernel("circuit", hidden_size=DIMS, head_dim=8)


@pytest.fixture
def plan(module):
    def make(sublayers):
        checked = module._checked_sublayers({"dims": DIMS, "sublayers": sublayers})
        return module._Plan(checked, module.TILES["portable"][0][1])

    return make


def copy(source, out, terms=1):
    return Unit([(source, 1)] * terms, [(ONE, 1)], 1.0, out)


def test_only_dependent_sublayers_take_levels_of_their_own(plan):
    chain = [building.ffn([copy(dim, dim + 1)]) for dim in range(1, 6)]
    loading_and_storing = 2
    assert plan(chain).levels == 5 + loading_and_storing
    assert plan(chain[::-1]).levels == 1 + loading_and_storing


def test_a_long_row_pads_no_other(plan):
    short = [copy(1, 2)] * 1000
    before, after = (plan([building.ffn(u)]) for u in (short, [*short, copy(1, 2, terms=10_000)]))
    assert len(after.terms()) - len(before.terms()) < 2 * (2 * 10_000)  # two words to a term
    assert after.levels == before.levels + 1


def test_the_plan_grows_with_the_weights_and_no_faster(plan):
    def size(made):
        return made.terms().nbytes + made.tasks().nbytes + 4 * made.slots

    narrow, wide = (random_circuit(PARAMETERS, scale)["sublayers"][:5] for scale in (4, 40))
    assert size(plan(wide)) <= 10 * size(plan(narrow))
    first, second, ninth, tenth = (size(plan(narrow * copies)) for copies in (1, 2, 9, 10))
    assert tenth - ninth == second - first


def test_the_timed_circuit_has_its_stated_size():
    circuit = random_circuit(CircuitParameters(hidden_size=2918))
    assert (len(circuit["sublayers"]), building.count_weights(circuit)) == (20, 888_921)


def csr(*parts):
    return tuple(map(torch.tensor, parts))


MALFORMED = [
    (0, "a", csr([0, 1], [DIMS], [1.0]), "a: index[0] is 100, but needs to be from 0 to 99"),
    (1, "b", csr([0, 1, 1, 1], [400], [1.0]), "b: index[0] is 400, but needs to be from 0 to 399"),
    (1, "a", csr([0, 1, 0, 1], [0], [1.0]), "a: row_ptr[2] is 0, but needs to be at least the"),
    (1, "a", csr([1, 1, 1, 1], [0], [1.0]), "a: row_ptr needs to run from 0 to 1"),
    (1, "a", csr([0, 1], [0], [1.0, 1.0]), "a: weight has 2 entries, but index calls for 1"),
    (1, "a", csr([0, 1], [0], [1.0]), "a has 1 rows, but khead calls for 3"),
    (1, "khead", torch.tensor([0, 1, 2]), "khead[2] is 2, but needs to be from 0 to 1"),
    (1, "nrows", torch.tensor([9, 0, 0]), "nrows[0] is 9, but needs to be from 0 to 8"),
    (1, "bconst", torch.tensor([0, 2**24 + 1, 0]), "bconst[1] is 16777217, but needs to be finite"),
    (2, "kind", "mlp", "kind is 'mlp', but needs to be 'ffn' or 'head'"),
]


@pytest.mark.parametrize(("number", "field", "value", "message"), MALFORMED)
def test_a_refusal_says_where_and_why(number, field, value, message, module, device):
    sublayers = list(edge_case_circuit(PARAMETERS)["sublayers"])
    sublayers[number] = sublayers[number] | {field: value}
    with pytest.raises(ValueError) as refusal:
        module.Executor({"dims": DIMS, "sublayers": sublayers}, 1, device)
    assert str(refusal.value).startswith(f"sublayer {number}: {message}")


@pytest.mark.parametrize(
    ("circuit", "batch", "message"),
    [
        ([], 1, "circuit is a list"),
        ({"dims": 99, "sublayers": []}, 1, "circuit: dims is 99, but this file is for 100"),
        ({"dims": DIMS}, 1, "circuit: sublayers is missing"),
        ({"dims": DIMS, "sublayers": [None]}, 1, "sublayer 0 is a NoneType"),
        ({"dims": DIMS, "sublayers": []}, -1, "batch is -1"),
    ],
)
def test_the_outline_is_checked_too(circuit, batch, message, module, device):
    with pytest.raises((TypeError, ValueError), match=message):
        module.Executor(circuit, batch, device)
