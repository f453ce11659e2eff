"""Kernels beside autograd: they say what they overwrite, and take batches of gradients."""

import pytest
import torch

WIDTH = 16


def norm_out(load_kernel, x):
    load_kernel("rmsnorm", hidden_size=WIDTH, dtype="fp32").run(x.clone(), x[0].clone(), out=x)


def norm_in_place(load_kernel, x):
    module = load_kernel("fused_add_rmsnorm", hidden_size=WIDTH, dtype="fp32", residual="inplace")
    module.run(x.clone(), x, x[0].clone())


def gemm_out(load_kernel, x):
    module = load_kernel("gemm", n=WIDTH, k=WIDTH, dtype="fp32")
    module.run(x.clone(), x.new_ones(WIDTH, WIDTH), out=x)


def circuit_step(load_kernel, x):
    module = load_kernel("circuit", hidden_size=WIDTH, head_dim=8)
    module.Executor({"dims": WIDTH, "sublayers": []}, len(x), x.device).step(x)


overwrites = pytest.mark.parametrize("overwrite", [norm_out, norm_in_place, gemm_out, circuit_step])


@overwrites
def test_a_backward_pass_refuses_a_tensor_that_was_overwritten(overwrite, load_kernel, device):
    x = torch.ones(2, WIDTH, device=device)
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    overwrite(load_kernel, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@overwrites
def test_a_tensor_without_a_version_is_written_too(overwrite, load_kernel, device):
    expected = torch.full((2, WIDTH), 2.0, device=device)
    with torch.inference_mode():
        x = expected.clone()
        overwrite(load_kernel, x)
    overwrite(load_kernel, expected)
    assert torch.equal(x, expected)


def batched(outputs, inputs, incoming):
    return torch.autograd.grad(outputs, inputs, incoming, retain_graph=True, is_grads_batched=True)


def vmapped(outputs, inputs, incoming):
    return torch.vmap(lambda v: torch.autograd.grad(outputs, inputs, v, retain_graph=True))(
        incoming
    )


def vmapped_twice(outputs, inputs, incoming):
    found = torch.vmap(lambda v: vmapped(outputs, inputs, v))([v[:, None] for v in incoming])
    return [gradient[:, 0] for gradient in found]


@pytest.mark.parametrize("differentiate", [batched, vmapped, vmapped_twice])
@pytest.mark.parametrize("used", [1, 2])
def test_a_batch_of_incoming_gradients(differentiate, used, load_kernel, device):
    form = {"hidden_size": WIDTH, "dtype": "fp32", "residual": "return", "backward": True}
    norm = load_kernel("fused_add_rmsnorm", eps=1e-5, **form)
    shapes = ((2, WIDTH), (2, WIDTH), (WIDTH,))
    x, residual, weight = inputs = [torch.randn(s, device=device).requires_grad_() for s in shapes]
    incoming = list(torch.randn(used, 3, 2, WIDTH, device=device))
    outputs = torch.rms_norm(x + residual, (WIDTH,), weight, 1e-5), x + residual
    torch.testing.assert_close(
        list(differentiate(norm.run(*inputs)[:used], inputs, incoming)),
        list(batched(outputs[:used], inputs, incoming)),
        rtol=1e-4,
        atol=1e-4,
    )
