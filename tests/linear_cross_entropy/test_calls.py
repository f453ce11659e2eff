"""linear_cross_entropy beside torch's own loss, in what the verifier's small cases do not reach."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_refused
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

HIDDEN, VOCABULARY = 16, 2500
SIZES = {"hidden_size": HIDDEN, "vocab_size": VOCABULARY}
EITHER_WAY = pytest.mark.parametrize("chunks", ["vocabulary", "tokens"])


def inputs(tokens, dtype, device):
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, HIDDEN, device=device) / 2 for rows in (tokens, VOCABULARY))
    labels = torch.randint(VOCABULARY, (tokens,), device=device)
    labels[0] = -100
    return x.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), labels


def with_gradients(loss, *leaves):
    return loss, *torch.autograd.grad(loss, leaves)


@EITHER_WAY
def test_it_compiles_for_any_number_of_tokens(chunks, load_kernel, device):
    run = load_kernel("linear_cross_entropy", **SIZES, dtype="fp32", chunks=chunks).run
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 5):
        x, weight, labels = inputs(tokens, torch.float32, device)
        expected = with_gradients(F.cross_entropy(x @ weight.T, labels), x, weight)
        torch.testing.assert_close(with_gradients(compiled(x, weight, labels), x, weight), expected)


@EITHER_WAY
def test_a_loss_scale_saves_small_gradients_in_float16(chunks, load_kernel, device):
    run = load_kernel("linear_cross_entropy", **SIZES, dtype="fp16", chunks=chunks).run
    x, weight, labels = inputs(3, torch.float16, device)
    count = torch.tensor(2**20, device=device)  # so each probability's share is below 2^-24
    (65_536 * run(x, weight, labels, count)).backward()
    truth = weight.detach().double().requires_grad_()
    (F.cross_entropy(x.double() @ truth.T, labels, reduction="sum") / 16).backward()
    torch.testing.assert_close(weight.grad.double(), truth.grad, rtol=0.01, atol=2e-7)


def test_a_frozen_head_gets_no_sums(load_kernel, device):
    run = load_kernel("linear_cross_entropy", **SIZES, chunks="tokens").run
    x, weight, labels = inputs(3, torch.bfloat16, device)
    saved = run(x, weight.detach(), labels).grad_fn.saved_tensors
    sums = [each.numel() for each in saved if each is not None and each.dtype == torch.float32]
    assert sums == [x.numel(), 0]


def test_chunks_of_tokens_need_a_reduction(kgen):
    options = ("--hidden-size=8", "--vocab-size=9", "--chunks=tokens", "--reduction=none")
    assert_refused(kgen("render", "linear_cross_entropy", *options), "chunks", "reduction")


class Allocations(TorchDispatchMode):
    """The most bytes that the results of torch's operations held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if function in (torch.ops.aten.new_empty.default, torch.ops.aten.zeros_like.default):
            self.sizes[StorageWeakRef(result.untyped_storage())] = result.nbytes
        self.peak = max(self.peak, sum(n for ref, n in self.sizes.items() if not ref.expired()))
        return result


def test_llamas_loss_stays_within_one_and_a_half_gib(load_kernel, monkeypatch):
    """Its host code runs on tensors without memory."""
    module = load_kernel("linear_cross_entropy", hidden_size=2048, vocab_size=128_256)
    monkeypatch.setattr(module, "_launch", lambda *_: None)
    monkeypatch.setattr(module, "_target", lambda _: "h100")
    monkeypatch.setattr(module, "_add_product", lambda *_: None)  # on a GPU, it makes no copies
    x, weight = (torch.empty(n, 2048, dtype=torch.bfloat16, device="meta") for n in (8192, 128_256))
    labels = torch.empty(8192, dtype=torch.int64, device="meta")
    with Allocations() as allocations:
        loss, *kept = module._run_forward(x, weight, labels, None)
        module._run_backward(loss, x, weight, labels, None, *kept, [True, True])
    assert weight.nbytes < allocations.peak < 1.5 * 2**30


@pytest.mark.parametrize("tokens", [8192, 10**6])
def test_chunks_narrow_as_tokens_grow(tokens, load_kernel):
    module = load_kernel("linear_cross_entropy", hidden_size=8, vocab_size=2**18)
    assert module._chunk_width(tokens) == {8192: 16_384, 10**6: 4096}[tokens]
