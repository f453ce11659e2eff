"""`kgen.patch` and `kgen init` on the real attentions, transitions and blocks of protein models."""

import copy
import importlib
import inspect
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import assert_refused, import_peer, randomized_weights
from torch import nn

import kgen as library
from kgen.patcher.proteins import probing

os.environ["LAYERNORM_TYPE"] = "torch"  # Protenix's other norm is a CUDA extension
DIM, N = 32, 5
CLOSE = {"rtol": 2e-4, "atol": 2e-4}
pytestmark = pytest.mark.usefixtures("_without_gradients")


@pytest.fixture
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def pair(device):
    """Two proteins, of which the second is padded."""
    torch.manual_seed(1)
    residues = torch.ones(2, N, device=device)
    residues[1, -2:] = 0
    return torch.randn(2, N, N, DIM, device=device), residues[:, :, None] * residues[:, None]


def boltz(name):
    return import_peer(f"boltz.model.layers.{name}")


def openfold3(name):
    return import_peer(f"openfold3.core.model.{name}")


def protenix(name):
    return import_peer(f"protenix.model.{name}")


def esmfold():
    return pytest.importorskip("transformers.models.esm.modeling_esmfold")


def twins(module, device):
    plain = randomized_weights(module, device)
    return plain, copy.deepcopy(plain)


def kernel_families(patch):
    return {name.partition("_d")[0] for name in patch.calls}


ATTENTIONS = {
    "Boltz": lambda: boltz("triangular_attention.attention").TriangleAttention(DIM, 16, 2, False),
    "ESMFold": lambda: esmfold().EsmFoldTriangleAttention(DIM, 16, 2),
    "OpenFold3": lambda: openfold3("layers.triangular_attention").TriangleAttention(DIM, 16, 2),
    "Protenix": lambda: protenix("triangular.triangular").TriangleAttention(DIM, 8, 2, False),
}
TRANSITIONS = {
    "Boltz": lambda: boltz("transition").Transition(DIM, 48),
    "ESMFold": lambda: esmfold().EsmFoldResidueMLP(DIM, 48),
    "OpenFold3": lambda: openfold3("layers.transition").SwiGLUTransition(DIM, 2),
    "OpenFold3, ReLU": lambda: openfold3("layers.transition").ReLUTransition(DIM, 2),
    "Protenix": lambda: protenix("modules.primitives").Transition(DIM, 2),
}
MODULES = {f"attention, {n}": make for n, make in ATTENTIONS.items()} | {
    f"transition, {name}": make for name, make in TRANSITIONS.items()
}
OPTIONS = {"transpose_bias": True, "chunk_size": 3, "inplace_safe": True, "ckpt_chunk_size": 2}


def inputs_of(module, pair):
    return pair if "mask" in inspect.signature(module.forward).parameters else pair[:1]


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_each_option_by_keyword_and_by_position(make, pair, device):
    plain, module = twins(make(), device)
    patch, signature = library.patch(module, strict=True), inspect.signature(plain.forward)
    own = {name: value for name, value in OPTIONS.items() if name in signature.parameters}
    whole = inputs_of(plain, pair)
    calls = [(whole, {})] + [(pair[:1], {})] * (len(whole) > 1) + [(whole, own)] * bool(own)
    for inputs, options in calls:
        call = signature.bind(*inputs, **options)
        call.apply_defaults()
        got = module(*call.args) if options else module(**call.arguments)
        torch.testing.assert_close(got, plain(*call.args), **CLOSE)
    assert list(patch.swapped) == [""] and patch.calls.total() == len(calls)


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_under_autocast_the_dtype_and_the_error_are_the_originals(make, pair, device):
    plain, module = twins(make(), device)
    z, *mask = inputs_of(plain, [tensor[1:] for tensor in pair])
    truth = plain(z, *mask)
    library.patch(module, strict=True)
    is_multiplied = mask and "Transition" in type(plain).__name__  # which may promote the result
    for masks in [[], mask, [mask[0].bfloat16()]] if is_multiplied else [mask]:
        with torch.autocast(device, torch.bfloat16):
            own, got = plain(z, *masks), module(z, *masks)
        assert got.dtype == own.dtype
    assert (got - truth).norm() < 1.5 * (own - truth).norm()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Boltz", {"use_kernels": True}),
        ("ESMFold", {"use_lma": True}),
        ("OpenFold3", {"use_cueq_triangle_kernels": True, "use_triton_triangle_kernels": True}),
        ("Protenix", {"triangle_attention": "cuequivariance"}),
    ],
)
def test_a_call_for_the_models_own_kernels_gets_ours(name, options, pair, device):
    plain, module = twins(ATTENTIONS[name](), device)
    z, mask = (tensor[1:] for tensor in pair)
    library.patch(module, strict=True)
    torch.testing.assert_close(module(z, mask, **options), plain(z, mask), **CLOSE)


def test_the_core_stands_in_for_cuequivariances(pair, device, monkeypatch):
    module = randomized_weights(ATTENTIONS["Boltz"](), device)
    attend = library.jit("triangle_attention", dim=DIM, heads=2, head_dim=16, dtype="fp32").attend
    monkeypatch.setattr(
        boltz("triangular_attention.primitives"),
        "kernel_triangular_attn",
        lambda q, k, v, tri_bias, mask, scale: attend(q, k, v, tri_bias, mask=mask, scale=scale),
    )
    torch.testing.assert_close(module(*pair, use_kernels=True), module(*pair), **CLOSE)


@pytest.mark.parametrize("change", ["a small inf", "no gate", "ReLU6", "GELU"])
def test_a_lookalike_keeps_its_own_forward(change, pair, device):
    module = (ATTENTIONS if change in ("a small inf", "no gate") else TRANSITIONS)["ESMFold"]()
    if change == "a small inf":  # a fully masked line then keeps its logits
        module.inf = 1e4
    elif change == "no gate":
        module.mha.sigmoid = nn.Identity()
    else:
        module.mlp[2] = getattr(nn, change)()
    plain, module = twins(module, device)
    patch, inputs = library.patch(module), inputs_of(plain, pair)
    torch.testing.assert_close(module(*inputs), plain(*inputs), rtol=1e-2, atol=1e-2)
    assert kernel_families(patch).isdisjoint({"triangle_attention", "transition"})


@pytest.mark.parametrize("dim", [32, 128, 256])
@pytest.mark.parametrize("activation", ["GELU", "SiLU", "Mish", "Hardswish", "ReLU"])
def test_an_activation_that_differs_only_near_zero_is_no_transition(
    activation, dim, device, monkeypatch
):
    """What the CPU does not match is probed again on a GPU, and less strictly."""
    monkeypatch.setattr(probing, "_CPU_TOLERANCE", probing._GPU_TOLERANCE)
    plain, gated = esmfold().EsmFoldResidueMLP(dim, 4 * dim), boltz("transition").Transition(dim)
    plain.mlp[2] = gated.silu = getattr(nn, activation)()
    for module, known in ((plain, "ReLU"), (gated, "SiLU")):
        patch = library.patch(module.to(device).eval())
        assert ("" in patch.swapped) == (activation == known)


def test_a_rectangle_or_a_bad_mask_is_the_originals_business(pair, device):
    plain, module = twins(ATTENTIONS["Boltz"](), device)
    patch, (z, mask) = library.patch(module), pair
    for arguments in ((z[:, :3], mask[:, :3]), (z, mask[:, :2])):
        for each in (plain, module):
            with pytest.raises(RuntimeError, match="size of tensor"):
                each(*arguments)
    assert (patch.calls.total(), patch.fallbacks.total()) == (0, 2)


def boltz_layer(device, with_sequence=False):
    layers, heads = boltz("pairformer"), {"pairwise_head_width": 16, "pairwise_num_heads": 2}
    if with_sequence:
        return twins(
            layers.PairformerLayer(16, DIM, 2, v2=True, post_layer_norm=True, **heads), device
        )
    return twins(layers.PairformerNoSeqLayer(DIM, **heads), device)


def with_next_draw(call, device):
    torch.manual_seed(2)
    return call(), torch.rand(3, device=device)


def test_boltzs_layer_is_five_calls_and_leaves_the_seed_as_the_original_does(pair, device):
    plain, layer = boltz_layer(device)
    patch = library.patch(layer, strict=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = with_next_draw(lambda: layer(*pair, 512, use_kernels=True), device)
    torch.testing.assert_close(got, with_next_draw(lambda: plain(*pair), device), **CLOSE)
    theirs = {f"aten::{name}" for name in ("linear", "softmax", "layer_norm", "add", "sigmoid")}
    assert theirs.isdisjoint(event.key for event in profile.key_averages())
    assert patch.calls.total() == 5 and not patch.left


def test_boltzs_layer_with_a_sequence_under_autocast(pair, device):
    plain, layer = boltz_layer(device, with_sequence=True)
    z, mask = (tensor[1:] for tensor in pair)
    inputs = (torch.randn(1, N, 16, device=device), z.bfloat16(), mask[:, 0], mask)
    truth = plain(inputs[0], inputs[1].float(), *inputs[2:])
    patch = library.patch(layer, strict=True)
    with torch.autocast(device, torch.bfloat16):
        results = zip(layer(*inputs), plain(*inputs), truth, strict=True)
    assert "" in patch.swapped
    for got, own, right in results:
        assert got.dtype == own.dtype and (got - right).norm() < 1.5 * (own - right).norm()


@pytest.mark.parametrize("change", ["a hook", "training", "another forward"])
def test_a_layer_that_cannot_run_whole_keeps_its_modules_kernels(change, pair, device, monkeypatch):
    plain, layer = boltz_layer(device)
    z, mask = (tensor[1:, :3, :3] for tensor in pair)
    if change == "another forward":
        monkeypatch.setattr(boltz("pairformer"), "get_dropout_mask", lambda *_, **__: 0.5)
    patch = library.patch(layer)
    for each in (plain, layer):
        each.train(change == "training")
        if change == "a hook":
            each.tri_att_end.register_forward_hook(lambda module, inputs, update: 2 * update)
    got, expected = (with_next_draw(lambda m=m: m(z, mask), device) for m in (layer, plain))
    torch.testing.assert_close(got, expected, **CLOSE)
    assert patch.calls.total() == 5 and patch.fallbacks.total() + len(patch.left) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_boltzs_layer_is_one_graph_under_torch_compile(dynamic, pair, device):
    plain, layer = boltz_layer(device)
    z, mask = (tensor[1:, :3, :3] for tensor in pair)
    library.patch(layer, strict=True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(compiled(z, mask), plain(z, mask), **CLOSE)


def openfold3_block():
    return openfold3("latent.base_blocks").PairBlock(DIM, DIM, 16, 2, "swiglu", 2, 0.25, False, 1e9)


def protenix_block():
    sizes = {"c_z": DIM, "c_s": 0, "c_hidden_mul": DIM, "c_hidden_pair_att": 16, "no_heads_pair": 2}
    return protenix("modules.pairformer").PairformerBlock(**sizes)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("make", "first", "own_kernels"),
    [
        (openfold3_block, [], {"use_cueq_triangle_kernels": True}),
        (
            protenix_block,
            [None],
            dict.fromkeys(["triangle_multiplicative", "triangle_attention"], "cuequivariance"),
        ),
    ],
    ids=["OpenFold3", "Protenix"],
)
def test_a_whole_block(make, first, own_kernels, in_place, pair, device):
    plain, block = twins(make(), device)
    (z, mask), options = pair, {"inplace_safe": in_place}
    patch = library.patch(block, strict=True)
    got = block(*first, z.clone(), mask, **options, **own_kernels)
    torch.testing.assert_close(got, plain(*first, z.clone(), mask, **options), **CLOSE)
    assert patch.calls.total() == 5


def test_esmfolds_whole_block(pair, device):
    sizes = {"sequence_state_dim": 16, "sequence_head_width": 8, "dropout": 0}
    config = SimpleNamespace(pairwise_state_dim=DIM, pairwise_head_width=16, **sizes)
    plain, block = twins(esmfold().EsmFoldTriangularSelfAttentionBlock(config), device)
    inputs = (torch.randn(2, N, 16, device=device), pair[0], pair[1][:, 0])
    patch = library.patch(block, strict=True)
    torch.testing.assert_close(block(*inputs), plain(*inputs), **CLOSE)
    assert kernel_families(patch) >= {"trimul", "triangle_attention", "transition"}


PAIR_MODULES = {"tri_mul_out", "tri_mul_in", "tri_att_start", "tri_att_end"}
PAIR_MODULES |= {"transition_z", "pair_transition", "mlp_pair"}


def published_boltz():
    templates = boltz("pairformer").PairformerNoSeqLayer(64)
    return [boltz("pairformer").PairformerNoSeqLayer(128), templates]


def published_openfold3():
    config = import_peer("openfold3.projects.of3_all_atom.config.model_config").model_config
    trunk, templates = config.architecture.pairformer, config.architecture.template
    return [
        openfold3("latent.pairformer").PairFormerStack(**{**trunk, "no_blocks": 1}),
        openfold3("latent.template_module").TemplatePairStack(
            **{**templates.template_pair_stack, "no_blocks": 1}
        ),
    ]


def published_protenix(c_z=128, **options):
    stacks = protenix("modules.pairformer")
    templates = stacks.TemplateEmbedder(n_blocks=1, c_z=c_z, **options)
    return [stacks.PairformerBlock(c_z=c_z, c_s=0, **options), templates]


def published_esmfold():
    config = pytest.importorskip("transformers.models.esm.configuration_esm").TrunkConfig()
    return [esmfold().EsmFoldTriangularSelfAttentionBlock(config)]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("Boltz-2", published_boltz),
        ("openfold3", published_openfold3),
        ("protenix", published_protenix),
        ("protenix-v2", lambda: published_protenix(256, hidden_scale_up=True)),
        ("esmfold", published_esmfold),
    ],
)
def test_init_writes_a_kernel_for_each_of_the_models_pair_modules(name, make, kgen, device):
    assert kgen("init", "--model", name).exit_code == kgen("render").exit_code == 0
    model = nn.ModuleList(make()).to(device).eval()
    patch = library.patch(model, "generated")
    wanted = {
        path for path, module in model.named_modules() if path.rpartition(".")[2] in PAIR_MODULES
    }
    assert len(wanted) >= 5 and wanted <= patch.swapped.keys(), str(patch)


def test_a_vendored_folder_patches_boltz(kgen, device, monkeypatch, tmp_path):
    kgen("init", "--model", "boltz")
    kgen("render")
    Path("generated").rename("boltz_kernels")
    monkeypatch.syspath_prepend(tmp_path)
    plain, layer = twins(boltz("pairformer").PairformerNoSeqLayer(128), device)
    z, mask = torch.randn(1, 2, 2, 128, device=device), torch.ones(1, 2, 2, device=device)
    patch = importlib.import_module("boltz_kernels.model").patch(layer, strict=True)
    with torch.autocast(device, torch.bfloat16):
        got, own = layer(z, mask), plain(z, mask)
    assert (got - plain(z, mask)).norm() < 1.5 * (own - plain(z, mask)).norm()
    assert type(patch).__module__ == "boltz_kernels.model.report" and patch.calls.total() == 5


def test_init_takes_esmfolds_sizes_from_its_config(kgen):
    transformers = pytest.importorskip("transformers")
    trunk = {"pairwise_state_dim": 64, "pairwise_head_width": 16}
    config = transformers.EsmConfig(
        vocab_size=33, is_folding_model=True, esmfold_config={"trunk": trunk}
    )
    config.save_pretrained("esmfold")
    assert kgen("init", "--model", "esmfold").exit_code == kgen("render").exit_code == 0
    assert Path("generated/triangle_attention_d64_h4_c16_fp32_ending_bias.py").exists()


@pytest.mark.parametrize("name", ["boltz1", "openfold"])
def test_init_in_another_dtype(name, kgen):
    assert_refused(kgen("init", "--model", name, "--tp", 2), "--tp", name)
    assert (
        kgen("init", "--model", name, "--dtype", "bf16").exit_code == kgen("render").exit_code == 0
    )
    assert len([*Path("generated").glob("triangle_attention_d128_*bf16*.py")]) == 4
