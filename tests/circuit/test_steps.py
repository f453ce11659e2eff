"""Results against the reference and against known answers, and ways of calling an executor."""

import re
import sys

import pytest
import torch
from support import ROOT

from kgen.families.circuit import building
from kgen.families.circuit.building import ONE, Channel, Head, Keys, Unit
from kgen.families.circuit.edge_cases import edge_case_circuit
from kgen.families.circuit.parameters import CircuitParameters
from kgen.families.circuit.reference import Reference
from kgen.kit.compare import expect_same_bits
from kgen.runtime import loader

SMALL = {"hidden_size": 37, "head_dim": 8}
PARAMETERS = CircuitParameters(**SMALL)
EDGE_CASES = edge_case_circuit(PARAMETERS)


@pytest.fixture
def module(load_kernel):
    return load_kernel("circuit", **SMALL)


def inputs(steps, batch, device):
    empty = torch.empty(steps, batch, PARAMETERS.hidden_size)
    return building.input_bits(empty, torch.Generator().manual_seed(0)).to(device)


def circuit(*sublayers):
    return {"dims": PARAMETERS.hidden_size, "sublayers": sublayers}


def test_fifty_steps_equal_the_reference(module, device):
    def observe(implementation):
        executor = implementation.Executor(EDGE_CASES, 2, device)
        xs, halts = inputs(50, 2, device), torch.arange(100, device=device).view(50, 2) % 7 > 4
        return executor.run(xs, ~halts), executor.state_dict()

    expect_same_bits(observe(module), observe(Reference(PARAMETERS)), "50 steps")


@pytest.mark.parametrize("implementation", ["generated", "reference"])
def test_a_head_by_hand(implementation, module, device):
    """Dim 1 writes at two tied keys, dim 2 is `a`, and dim 3 is the word."""
    always = [(ONE, 1)]
    keys = Keys(q={1: always, 5: always}, k={1: [(1, 1)], 5: [(1, 1)]})
    channels = [*building.ballast(8), Channel([(3, 1)], always, odim=4, ow=2)]
    head = building.heads(8, 1, [keys], [Head(0, channels, a=[(2, 1)], nrows=2)])
    chosen = module if implementation == "generated" else Reference(PARAMETERS)
    executor = chosen.Executor(circuit(head), 1, device)

    # write, a, word -> what is read, and what row 1 then holds
    steps = [(1, 110, 6, 12, 6), (0, 0, 9, 12, 6), (0, 110, 9, 12, 3), (0, 1, 9, 0, 0)]
    for write, a, word, read, held in steps:
        x = torch.zeros(1, PARAMETERS.hidden_size, device=device)
        x[0, :4] = torch.tensor([1, write, a, word])
        assert executor.step(x)[0, 4] == read
        assert executor.state_dict()["0.state"][0, 0, :, 2].tolist() == [0, held] + [0] * 6
    assert executor.state_dict()["0.history"][0, :, 2].tolist() == [1, 110, 0]


def test_a_sublayer_reads_its_input_and_not_its_output(module, device):
    always = [(ONE, 1)]
    swap = building.ffn(
        [Unit([(1, 1), (2, -1)], always, sign, out) for sign, out in ((-1, 1), (1, 2))]
    )
    x = torch.zeros(1, PARAMETERS.hidden_size, device=device)
    x[0, :3] = torch.tensor([1, 5, 8])
    executor = module.Executor(circuit(swap, swap, swap), 1, device)
    assert executor.step(x)[0, :3].tolist() == [1, 8, 5]


def test_the_example_in_the_manual(kgen, tmp_path, monkeypatch, capsys):
    section = (ROOT / "docs/circuit.md").read_text().split("## Example")[1]
    command, code, printed = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:3]
    assert kgen(*command.split()[1:]).exit_code == 0
    monkeypatch.setitem(sys.modules, "ram", loader.load_file(tmp_path / "ram.py"))
    exec(code, {})
    assert capsys.readouterr().out == printed


def test_a_saved_circuit_and_state_continue_in_another_tile(load_kernel, device, tmp_path):
    first = load_kernel("circuit", **SMALL).Executor(EDGE_CASES, 3, device)
    xs = inputs(4, 3, device)
    first.run(xs[:2])
    torch.save((EDGE_CASES, first.state_dict()), tmp_path / "saved.pt")
    saved_circuit, state = torch.load(tmp_path / "saved.pt")

    tile = {"block_batch": 16, "head_batch": 4, "block_units": 8, "block_slots": 64}
    other = load_kernel("circuit", **SMALL, targets=[], tile=tile)
    second = other.Executor(saved_circuit, 3, device)
    second.load_state_dict(state)
    assert torch.equal(second.run(xs[2:].clone()), first.run(xs[2:]))
    expect_same_bits(second.state_dict(), first.state_dict(), "state")


@pytest.mark.parametrize("rows", [1, [1], torch.tensor([1, 1]), torch.tensor([False, True, False])])
def test_reset_clears_only_its_rows(rows, module, device):
    with torch.inference_mode():  # which must not tie the executor to that mode
        executor = module.Executor(EDGE_CASES, 3, device)
    executor.load_state_dict({key: zeros + 1 for key, zeros in executor.state_dict().items()})
    executor.reset([])
    executor.reset(rows)
    for tensor in executor.state_dict().values():
        assert [row.unique().tolist() for row in tensor] == [[1], [0], [1]]


def test_a_run_too_long_for_one_grid_is_split(module, device, monkeypatch):
    whole, parts = (module.Executor(EDGE_CASES, 1, device) for _ in range(2))
    active = torch.tensor([[1], [0], [1]], device=device)
    expected = whole.run(inputs(3, 1, device), active)
    monkeypatch.setattr(module, "MOST_PROGRAMS", len(parts._tables[1]))
    assert torch.equal(parts.run(inputs(3, 1, device), active), expected)


def test_two_copies_step_under_torch_compile(write_kernel, device):
    path = write_kernel("circuit", **SMALL).path
    first, second = (loader.load_file(path).Executor(EDGE_CASES, 2, device) for _ in range(2))
    both = torch.compile(
        lambda xs, active: (first.run(xs[:2], active), second.step(xs[2])),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    xs, expected = inputs(3, 2, device), inputs(3, 2, device)
    active = torch.tensor([0, 1], device=device)
    both(xs, active)
    references = [Reference(PARAMETERS).Executor(EDGE_CASES, 2, device) for _ in range(2)]
    references[0].run(expected[:2], active)
    references[1].step(expected[2])
    expect_same_bits(
        (xs, first.state_dict(), second.state_dict()),
        (expected, *(reference.state_dict() for reference in references)),
        "compiled",
    )


@pytest.mark.gpu
def test_many_executors_share_a_busy_gpu(module):
    """Each launch has more programs than the GPU runs at once, so all wait on absent ones."""
    xs = inputs(50, 200, "cuda")
    expected = Reference(PARAMETERS).Executor(EDGE_CASES, 200, "cuda").run(xs.clone())
    jobs = [(module.Executor(EDGE_CASES, 200, "cuda"), xs.clone()) for _ in range(6)]
    square = torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    for number, (executor, own) in enumerate(jobs):
        with torch.cuda.stream(torch.cuda.Stream(priority=-(number % 2))):
            executor.run(own[:25])
            square @ square
            executor.run(own[25:])
    torch.cuda.synchronize()
    assert all(torch.equal(own, expected) for _, own in jobs)
