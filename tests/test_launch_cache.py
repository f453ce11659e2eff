"""A file keeps one direct launch for each variant, so its variants must not grow with the sizes."""

from itertools import product
from types import SimpleNamespace

import torch

TRANSITION = {"family": "transition", "dim": 16, "hidden_dim": 16, "backward": True}


def recorded_variants(module, monkeypatch):
    variants = []
    monkeypatch.setattr(module, "_launch", lambda *arguments: variants.append(arguments[5:]))
    return variants


def test_a_backward_pass_tells_apart_only_the_sizes_that_triton_does(load_kernel, monkeypatch):
    module, x = load_kernel(**TRANSITION), torch.empty(4)
    kernel = SimpleNamespace(arg_names=["x_ptr", "y_ptr", "strides", "n", "WIDTH", "BLOCK"])
    variants = recorded_variants(module, monkeypatch)
    for n in range(2, 500):
        module._start(kernel, None, 1, x, x, (16 * n, 1), n, 8)
    assert len(set(variants)) == 2  # multiples of 16, and the others

    for others in [
        (x, (32, 1), 1, 8),
        (x, (32, 1), 2**31, 8),
        (x, (32, 1), 2, 4),
        (x, (33, 1), 2, 8),
        (x[1:], (32, 1), 2, 8),
        (x.half(), (32, 1), 2, 8),
        (None, (32, 1), 2, 8),
    ]:
        module._start(kernel, None, 1, x, *others)
        assert variants[-1] not in variants[:-1]


def test_experts_keep_no_launch_for_each_stride_of_x(load_kernel, monkeypatch, device):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "experts": 2, "top_k": 1}
    module = load_kernel("moe", dtype="fp32", **sizes)
    variants = recorded_variants(module, monkeypatch)
    gate_up, down = torch.empty(2, 16, 8, device=device), torch.empty(2, 8, 8, device=device)

    def variants_after(widths):
        for width, tokens in product(widths, (1, 5)):
            x = torch.empty(tokens, width, device=device)[:, :8]
            module.run(x, x.new_empty(tokens, 2), gate_up, down)
        return set(variants)

    assert variants_after([8, 9]) == variants_after(range(10, 30))
