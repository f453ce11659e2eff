"""`kgen.patch(training=True)` on the real blocks of protein models."""

import copy
import importlib
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from support import assert_refused, import_peer, randomized_weights
from torch.utils.checkpoint import checkpoint

import kgen as library

os.environ["LAYERNORM_TYPE"] = "torch"  # Protenix's other norm is a CUDA extension
DIM, N = 32, 4


@pytest.fixture
def pair(device):
    """One protein, which is padded."""
    torch.manual_seed(1)
    residues = (torch.arange(N, device=device) < N - 1).float()[None]
    return torch.randn(1, N, N, DIM, device=device), residues[:, :, None] * residues[:, None]


def boltz_layer(dim=DIM, **sizes):
    return import_peer("boltz.model.layers.pairformer").PairformerNoSeqLayer(dim, **sizes)


def small_boltz_layer():
    return boltz_layer(pairwise_head_width=16, pairwise_num_heads=2)


def openfold3_block():
    blocks = import_peer("openfold3.core.model.latent.base_blocks")
    return blocks.PairBlock(DIM, DIM, 16, 2, "swiglu", 2, 0.25, False, 1e9)


def twins(module, device):
    plain = randomized_weights(module, device).train()
    return plain, copy.deepcopy(plain)


def gradients(module, z, mask, call=None):
    """Under one seed, so with the same dropout."""
    torch.manual_seed(2)
    z = z.clone().requires_grad_()
    y = (call or module)(z, mask).float()
    names, weights = zip(*module.named_parameters(), strict=True)
    found = torch.autograd.grad(y, [z, *weights], torch.randn_like(y))
    return {"y": y.detach(), **dict(zip(("z", *names), found, strict=True))}


def worst_error(found, expected):
    return max((found[name] - each).norm() / each.norm() for name, each in expected.items())


@pytest.mark.parametrize("make", [small_boltz_layer, openfold3_block])
def test_every_gradient_is_torchs_and_none_is_made_by_it(make, pair, device):
    plain, block = twins(make(), device)
    patch = library.patch(block, training=True, strict=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = gradients(block, *pair)
    assert worst_error(found, gradients(plain, *pair)) < 1e-4
    theirs = ("native_layer_norm", "silu", "sigmoid")
    theirs = {"aten::_softmax_backward_data", *(f"aten::{name}_backward" for name in theirs)}
    assert theirs.isdisjoint(event.key for event in profile.key_averages())
    assert patch.calls.total() == 5 and not patch.left


def test_under_autocast_and_checkpointing_the_error_is_the_originals(pair, device):
    plain, layer = twins(small_boltz_layer(), device)
    truth = gradients(plain, *pair)
    library.patch(layer, training=True, strict=True)
    with torch.autocast(device, torch.bfloat16):
        own = gradients(plain, *pair)
        found = gradients(layer, *pair, partial(checkpoint, layer, use_reentrant=False))
    assert all(each.dtype == torch.float32 for each in found.values())
    assert worst_error(found, truth) < 1.5 * worst_error(own, truth)


@pytest.mark.parametrize("change", ["a mask with a gradient", "a backward hook", "no training"])
def test_what_a_kernel_would_lose_takes_the_original_path(change, pair, device):
    plain, module = twins(small_boltz_layer().tri_mul_out, device)
    patch, (z, mask) = library.patch(module, training=change != "no training"), pair
    mask.requires_grad_(change == "a mask with a gradient")
    for each in (plain, module) if change == "a backward hook" else ():
        each.p_out.register_full_backward_hook(lambda _, inputs, outputs: (2 * inputs[0],))
    assert worst_error(gradients(module, z, mask), gradients(plain, z, mask)) == 0
    assert (patch.calls.total(), patch.fallbacks.total()) == (0, 1)


def test_a_vendored_folder_trains_boltz(kgen, device, monkeypatch, tmp_path):
    assert kgen("init", "--model", "boltz1", "--dtype", "bf16", "--training").exit_code == 0
    assert kgen("render").exit_code == 0
    Path("generated").rename("trained_boltz")
    monkeypatch.syspath_prepend(tmp_path)
    plain, layer = twins(boltz_layer(128), device)
    z, mask = torch.randn(1, 2, 2, 128, device=device), torch.ones(1, 2, 2, device=device)
    patch = importlib.import_module("trained_boltz.model").patch(layer, training=True, strict=True)
    truth = gradients(plain, z, mask)
    with torch.autocast(device, torch.bfloat16):
        found, own = gradients(layer, z, mask), gradients(plain, z, mask)
    assert worst_error(found, truth) < 1.5 * worst_error(own, truth) and patch.calls.total() == 5


def test_init_refuses_to_train_in_float16(kgen):
    result = kgen("init", "--model", "boltz", "--dtype", "fp16", "--training")
    assert_refused(result, "--training", "bfloat16 or float32")
    assert not Path("kgen.toml").exists()
