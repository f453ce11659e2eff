"""`kgen.patch` on the real triangle modules of Boltz, and of OpenFold as transformers ships it."""

from types import SimpleNamespace

import pytest
import torch
from support import import_peer

import kgen as library


def randomized(module, device):
    """Both projects start their last layer at zero, which would make any kernel look right."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter) / parameter.shape[-1] ** (
            parameter.dim() / 2 - 0.5
        )
    return module.to(device).eval()


@pytest.fixture
def pair(device):
    torch.manual_seed(1)
    return torch.randn(2, 9, 9, 32, device=device), (
        torch.rand(2, 9, 9, device=device) > 0.3
    ).float()


def boltz(direction, device):
    layers = import_peer("boltz.model.layers.triangular_mult")
    return randomized(getattr(layers, f"TriangleMultiplication{direction}")(32), device)


def openfold(outgoing, device):
    esmfold = pytest.importorskip("transformers.models.esm.modeling_esmfold")
    config = SimpleNamespace(pairwise_state_dim=32)
    return randomized(esmfold.EsmFoldTriangleMultiplicativeUpdate(config, outgoing), device)


@pytest.mark.parametrize("direction", ["Outgoing", "Incoming"])
@torch.no_grad()
def test_boltz(direction, pair, device, launches):
    module = boltz(direction, device)
    expected = module(*pair)
    with torch.autocast(device, torch.bfloat16):
        own = module(*pair)

    assert list(library.patch(module).swapped) == [""]
    torch.testing.assert_close(module(*pair, use_kernels=False), expected, rtol=1e-4, atol=1e-4)
    assert launches.pop("trimul") > 0
    with torch.autocast(device, torch.bfloat16):
        got = module(*pair)
    assert launches["trimul"] > 0 and got.dtype == own.dtype
    assert (got - expected).norm() < 1.5 * (own - expected).norm()


@pytest.mark.parametrize("outgoing", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"inplace_safe": True}, {"inplace_safe": True, "_add_with_inplace": True}]
)
@torch.no_grad()
def test_openfold(outgoing, options, pair, device, launches):
    module, (z, mask) = openfold(outgoing, device), pair
    theirs, ours = z[0].clone(), z[0].clone()
    expected = module(theirs, mask[0], **options)
    library.patch(module)
    got = module(ours, mask[0], **options)
    torch.testing.assert_close((got, ours), (expected, theirs), rtol=1e-4, atol=1e-4)
    assert launches["trimul"] > 0


@torch.no_grad()
def test_openfold_with_fused_projections(pair, device):
    module = openfold(False, device)
    expected = module(pair[0])
    for kind in "pg":
        halves = [module._modules.pop(f"linear_{side}_{kind}") for side in "ab"]
        fused = torch.nn.Linear(32, 64, device=device)
        fused.weight.copy_(torch.cat([half.weight for half in halves]))
        fused.bias.copy_(torch.cat([half.bias for half in halves]))
        module.add_module(f"linear_ab_{kind}", fused)
    library.patch(module)
    torch.testing.assert_close(module(pair[0]), expected, rtol=1e-4, atol=1e-4)


def test_gradients_take_the_original_path_and_other_layers_stay(pair, device, launches):
    model = torch.nn.ModuleDict(
        {"triangle": boltz("Outgoing", device), "other": torch.nn.Linear(4, 4)}
    )
    patch = library.patch(model)
    assert (list(patch.swapped), list(patch.left)) == (["triangle"], ["other"])
    model["triangle"](*pair).sum().backward()
    assert model["triangle"].p_in.weight.grad.any() and not launches
