"""Known answers, and calls that the verifier's cases do not make."""

import math
from itertools import product

import pytest
import torch

from kgen.families.trimul.harness import TriMulHarness
from kgen.families.trimul.parameters import TriMulParameters
from kgen.families.trimul.reference import Builtin, Reference, tolerance
from kgen.kit import fields
from kgen.kit.compare import expect_close
from kgen.kit.tensors import Tensors, constant

SMALL = {"dim": 32, "hidden_dim": 16}


@pytest.fixture
def prepare(load_kernel, device):
    """A module, its reference, and x, mask and weights for it."""

    def make(n, tile=None, changes=None, **entry):
        parameters = fields.parse(TriMulParameters, entry)
        module = load_kernel("trimul", **entry, tile=tile or {})
        recipe = TriMulHarness(parameters).recipe(n).but(**changes or {})
        return module, Reference(parameters), *recipe.arguments(Tensors(device)).values()

    return make


def assert_right(y, reference, x, mask, weights):
    own, truth = reference.run(x, mask, weights), reference.run(x.double(), mask, weights)
    expect_close("y", y, own, truth, tolerance(reference.parameters))


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("gate", ["hidden", "output"])
def test_the_reference_is_the_formula(direction, gate):
    parameters = fields.parse(
        TriMulParameters, {"dim": 3, "hidden_dim": 16, "direction": direction, "gate": gate}
    )
    recipe = TriMulHarness(parameters).recipe(3).but(lengths={"...": ()})
    x, mask, w = recipe.arguments(Tensors("cpu", exact=True)).values()

    def norm(v, name):
        scaled = (v - v.mean()) / math.sqrt(v.var(correction=0) + 1e-5)
        return scaled * w[f"{name}.weight"] + w[f"{name}.bias"]

    def side(name, i, k):
        at = (i, k) if direction == "outgoing" else (k, i)
        z = norm(x[at], "norm")
        return w[f"{name}_proj.weight"] @ z * (w[f"{name}_gate.weight"] @ z).sigmoid() * mask[at]

    y = Reference(parameters).run(x, mask, w)
    for i, j in product(range(3), repeat=2):
        t = norm(sum(side("left", i, k) * side("right", j, k) for k in range(3)), "to_out_norm")
        opening = (w["out_gate.weight"] @ norm(x[i, j], "norm")).sigmoid()
        out = w["to_out.weight"]
        expected = out @ (t * opening) if gate == "hidden" else out @ t * opening
        torch.testing.assert_close(y[i, j], expected)


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize(
    "form",
    [{"gate": "output"}, {"hidden_dim": 136}, {"dim": 136, "gate": "output", "dtype": "bf16"}],
    ids=["resident", "gate stored", "gate in y"],
)
def test_several_chunks_and_several_tiles_in_a_line(form, direction, prepare):
    entry = SMALL | form | {"direction": direction}
    module, reference, *arguments = prepare(17, {"block_pairs": 16}, **entry)
    y = module.run(*arguments, low_memory=True)
    assert_right(y, reference, *arguments)
    x, *others = arguments
    assert torch.equal(module.run_in_place(x.clone(), *others), y)
    added = module.run_in_place(x.clone(), *others, add=True)
    assert torch.equal(added, module.run(*arguments, low_memory=True, add=True))
    # The kernel adds before it rounds, so only y's own rounding and the sum's lie between them.
    exact, eps = x.float() + y.float(), torch.finfo(x.dtype).eps
    bound = eps * (y.abs() + exact.abs())
    if x.is_cuda and reference.parameters.gate == "hidden":
        # With no gate after it, the last dot's sum starts at x, and each step of 16 truncates it.
        steps = -(-entry["hidden_dim"] // 16)
        bound += steps * 2.0**-23 * (x.abs() + y.abs().amax(-1, keepdim=True))
    assert ((added - exact).abs() <= bound).all()


def test_sums_at_the_bound_stay_finite(prepare):
    """Every pair's z lies along the projections' rows, and every gate is wide open."""
    module, reference, x, _, weights = prepare(20, **SMALL, bias=True)
    direction = torch.tensor([1.0, -1.0], device=x.device).repeat(16)
    x = direction.expand_as(x)
    weights["norm.weight"].fill_(1), weights["norm.bias"].zero_()
    for side in ("left", "right"):
        sizes = torch.linspace(1, 4000, 16, device=x.device)
        weights[f"{side}_proj.weight"] = sizes[:, None] * direction
        weights[f"{side}_gate.bias"].fill_(30)
    expected = reference.run(x.double(), None, weights).float()
    torch.testing.assert_close(module.run(x, None, weights), expected, atol=1e-2, rtol=1e-2)


def test_views_of_fused_float32_parameters_beside_a_16_bit_x(prepare):
    wide = {"dtypes": {"weights": torch.float32}}
    module, reference, x, mask, weights = prepare(
        3, changes=wide, **SMALL, dtype="bf16", gate="output"
    )
    fused = torch.nn.Parameter(
        torch.cat([weights["left_proj.weight"], weights["right_proj.weight"]])
    )
    views = weights | {"left_proj.weight": fused[:16], "right_proj.weight": fused[16:]}
    with torch.inference_mode():
        assert_right(module.run(x, mask, views), reference, x, mask, weights)


def test_a_dict_is_read_on_every_call_and_packed_weights_are_a_copy(prepare):
    module, _, x, mask, weights = prepare(2, changes={"values": {"mask": constant(1.0)}}, **SMALL)
    packed, before = module.pack(weights), module.run(x, mask, weights)
    weights["to_out.weight"].mul_(2)
    torch.testing.assert_close(module.run(x, mask, weights), 2 * before)
    assert torch.equal(module.run(x, mask, packed), before)


def test_another_files_packed_weights_are_refused(prepare):
    outgoing, _, x, mask, weights = prepare(2, **SMALL)
    incoming = prepare(2, **SMALL, direction="incoming")[0]
    with pytest.raises(TypeError, match=r"weights is a Packed, but needs .* what this file made"):
        incoming.run(x, mask, outgoing.pack(weights))


def test_only_the_competitions_form_has_its_entry_point(load_kernel):
    assert hasattr(load_kernel("trimul"), "custom_kernel")
    assert not hasattr(load_kernel("trimul", gate="output"), "custom_kernel")


def test_two_copies_live_together_under_torch_compile(prepare, device):
    first, _, x, mask, weights = prepare(3, **SMALL)
    second = prepare(3, **SMALL)[0]
    packed = second.pack(weights)

    def both(x, mask):
        return second.run(first.run(x, mask, weights), None, packed, low_memory=True) * 2

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend=backend)
    for n in (3, 2):
        arguments = x[:, :n, :n].contiguous(), mask[:, :n, :n].contiguous()
        assert torch.equal(compiled(*arguments), both(*arguments))


@pytest.mark.gpu
def test_cpu_tensors_are_named(prepare):
    module, _, x, mask, weights = prepare(2, **SMALL)
    on_cpu = {key: weight.cpu() for key, weight in weights.items()}
    with pytest.raises(ValueError, match="is on cpu"):
        module.run(x.cpu(), None, on_cpu)
    with pytest.raises(ValueError, match=r"norm\.weight is on cpu"):
        module.run(x, mask, on_cpu)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256, 384, 768])
def test_passes_the_competitions_tolerance(dim, load_kernel):
    module = load_kernel("trimul", dim=dim)
    parameters = fields.parse(TriMulParameters, {"dim": dim})
    shapes = [(1, 32), (2, 64), (2, 128), (2, 256), (1, 512), (1, 768), (1, 1024)]
    generator = torch.Generator("cuda").manual_seed(dim)
    for seed, ((batch, n), heavy, masked) in enumerate(product(shapes, (0, 1), (0, 1))):
        weights = TriMulHarness(parameters).recipe(1).arguments(Tensors("cuda", seed))["weights"]
        x = torch.empty(batch, n, n, dim, device="cuda")
        x.cauchy_(0, 2, generator=generator) if heavy else x.normal_(generator=generator)
        bits = torch.randint(2, x.shape[:-1], generator=generator, device="cuda")
        mask = bits if masked else torch.ones_like(bits, dtype=torch.float32)
        y = module.custom_kernel((x, mask, weights, {"dim": dim, "hidden_dim": 128}))
        expected = Builtin(parameters).run(x, mask, weights)
        excess = y.sub_(expected).abs_().sub_(expected.abs_().mul_(2e-2)).max().item()
        assert excess <= 2e-2, (batch, n, heavy, masked)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_4096_residues_are_right_where_sampled(direction, prepare):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    entry = {"dtype": "bf16", "gate": "output", "direction": direction}
    module, reference, _, _, weights = prepare(1, **entry)
    x = torch.randn(1, 4096, 4096, 128, dtype=torch.bfloat16, device="cuda")
    mask = torch.rand(x.shape[:-1], device="cuda") < 0.9
    picked = [*range(0, 4096, 131), 4095]
    own = reference.sample(x, mask, weights, picked, torch.float32).bfloat16()
    truth = reference.sample(x, mask, weights, picked, torch.float64)
    for low_memory in (False, True):
        y = module.run(x, mask, weights, low_memory=low_memory)[:, picked][:, :, picked]
        expect_close("y", y, own, truth, tolerance(reference.parameters))
