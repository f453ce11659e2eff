"""A file keeps one direct launch for each variant, so its variants must not grow with the sizes."""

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
