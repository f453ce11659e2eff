"""What is derived from a signature, on a family that uses all that one can say."""

import json
from pathlib import Path

import pytest
import torch
from support import assert_passes_ruff, edit

from kgen.codegen import tunings
from kgen.kit.dtypes import DType, Storage
from kgen.kit.signature import Gradients, Signature, Tensor
from kgen.runtime import loader
from kgen.runtime.gpu import Gpu
from kgen.specs import spec
from kgen.tune import tuner
from kgen.tune.job import Won
from kgen.verify.job import Options
from kgen.workspace import project


@pytest.fixture
def kernel(tmp_path):
    parsed = spec.parse({"family": "gather", "width": 16}, root=Path(__file__).parent)
    project.update([parsed], tmp_path, tmp_path / "tunings.json")
    return project.Kernel(parsed, tmp_path / parsed.file_name)


@pytest.mark.kernels
def test_it_verifies_and_carries_only_what_it_calls(kernel, assert_verifies):
    names = {check.name for check in assert_verifies(kernel).checks}
    assert {"batch = 3, tokens = 5", "out is residual", "square: gradients: normal"} <= names
    assert_passes_ruff(kernel.path)
    assert "def _nibble" in kernel.path.read_text() and "_unused" not in kernel.path.read_text()


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ("column % 8 * 4", "(7 - column % 8) * 4", "normal"),
        (" & (entry < entries)", "", "an index out of range touches nothing"),
        ("seen[1:] += tokens", "seen[1:] = tokens", "normal"),
        ("out + _nibble", "out * (BLOCK_TOKENS == 1) + _nibble", "batch = 2, tokens = 5"),
    ],
)
def test_a_fault_is_found(old, new, check, kernel, verifier, device):
    if device == "cuda" and "range" in check:
        pytest.skip("only the interpreter sees a stray load")
    edit(kernel.path, old, new)
    assert verifier.verify(kernel, Options(only=check)).failures


def test_gradients_reach_a_dict_of_weights(kernel, device):
    square = loader.load_file(kernel.path).square
    for function in (square, torch.compile(square, fullgraph=True, backend="aot_eager")):
        x, scale, shift = (torch.randn(shape, device=device) for shape in ((3, 16), 16, 16))
        weights = {"shift": shift, "scale": scale.requires_grad_()}
        function(x.requires_grad_(), weights, 1.5).sum().backward()
        torch.testing.assert_close(x.grad, 3 * x * scale)
        torch.testing.assert_close(scale.grad, 1.5 * x.square().sum(0))


@pytest.mark.parametrize(
    ("gradients", "words"),
    [
        (Gradients(of=("z",), saves=("x",)), "name z"),
        (Gradients(of=("x",), saves=()), "the form of x's gradient"),
    ],
)
def test_gradients_that_cannot_be_derived_are_refused(gradients, words):
    x, y = Tensor("rows", DType.FLOAT32), Tensor("rows", DType.FLOAT16)
    with pytest.raises(ValueError, match=words):
        Signature(arguments={"x": x}, results={"y": y}, gradients=gradients)


def test_buckets_over_two_axes_are_tuned_and_stored(kernel, tmp_path):
    class LastWinsIfLong:
        def stream(self, perform, job):
            yield Won(job.candidates[0 if job.bucket.limit[1] else -1], (1.0,))

    store = tmp_path / "tunings.json"
    list(tuner.tune(kernel, store, Gpu("", "sm_90", "", ""), LastWinsIfLong()))
    stored = json.loads(store.read_text())
    assert stored["format"] == 2 and len(tunings.read(store)) == 4
    assert stored["tunings"][0]["bucket"] == {"batch": 2, "tokens": 4}
    module = loader.load_file(kernel.path)
    sizes = [(1, 4), (2, 5), (3, 4), (9, 9)]
    picked = [tuple(module._pick_along(module.TILES["h100"], size)) for size in sizes]
    assert picked == [(1, 1), (8, 4), (1, 2), (8, 4)]


def test_bytes_moved(kernel):
    signature = kernel.spec.signatures[0]
    lengths = {"WIDTH": 16, "entries": 10, "batch": 2, "tokens": 3}
    assert signature.bytes_moved(lengths) == 10 * 8 + 10 + 6 * 4 + 2 * 6 * 64 + 3 * 4


@pytest.mark.parametrize(
    ("argument", "result", "words"),
    [
        (Tensor("rows WIDHT", DType.FLOAT32), "rows", "axis WIDHT"),
        (Tensor("rows", DType.FLOAT32), "columns", "axis columns"),
        (Tensor("rows", Storage.INT32, role="index"), "rows", "indexes"),
        (Tensor("rows*2", DType.FLOAT32), "rows", "is no axis"),
    ],
)
def test_a_signature_that_cannot_be_met_is_refused(argument, result, words):
    with pytest.raises(ValueError, match=words):
        Signature(arguments={"x": argument}, results={"y": Tensor(result, DType.FLOAT32)})
