"""A kernel that overwrites a tensor must tell autograd, as torch's in-place operations do."""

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


pytestmark = pytest.mark.parametrize("overwrite", [norm_out, norm_in_place, gemm_out, circuit_step])


def test_a_backward_pass_refuses_a_tensor_that_was_overwritten(overwrite, load_kernel, device):
    x = torch.ones(2, WIDTH, device=device)
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    overwrite(load_kernel, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_without_a_version_is_written_too(overwrite, load_kernel, device):
    expected = torch.full((2, WIDTH), 2.0, device=device)
    with torch.inference_mode():
        x = expected.clone()
        overwrite(load_kernel, x)
    overwrite(load_kernel, expected)
    assert torch.equal(x, expected)
