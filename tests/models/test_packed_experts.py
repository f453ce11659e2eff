"""`kgen.load` on experts that are not all stored alike. Each twin was expanded by the makers."""

import copy
import re
from functools import partial

import pytest
import torch
from support import assert_refused

import kgen as library
from kgen.patcher.quantized.experts import PackedExperts
from kgen.patcher.quantized.scheme import Scheme
from kgen.planner import random_weights

pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("no_gradients")

import checkpoints  # noqa: E402

SIZES = {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
USUAL = {"bits": 4, "group_size": 64, "sym": True, "desc_act": False}
# Each has GPTQ's settings by the ends of the modules' names, and the kernel that it calls for.
MIXES = {
    "orders": ({"_proj": {"desc_act": True, "group_size": 32}}, "int4_group_size32_act_order"),
    "an order in down": ({"down_proj": {"desc_act": True}}, "int4_group_size64"),
    "an order in one up": ({"2.up_proj": {"desc_act": True}}, "int4_group_size64_act_order"),
    "groups by projection": ({"down_proj": {"group_size": 32}}, "64_down_group_size32"),
    "whole rows in down": ({"down_proj": {"group_size": -1}}, "64_down_group_size0"),
    "groups by expert": (
        {"1.gate_proj": {"group_size": 32}, "3.down_proj": {"group_size": -1}},
        "32_down_group_size64",
    ),
    "zero points and bits by expert": (
        {"0.up_proj": {"sym": False}, "1.down_proj": {"bits": 8, "desc_act": True}},
        "int8_group_size64_zero_points",
    ),
}


@pytest.fixture
def write(tiny_model, tmp_path):
    def both(config, packer_of):
        """`packer_of` takes the name of an expert's projection. All else stays plain."""
        model = tiny_model("qwen3_moe", torch.float16, **SIZES, moe_intermediate_size=128).cpu()
        names = []

        def chosen(name):
            names.append(name)
            return ".experts." in name

        def pack(weight):
            return packer_of(names[-1])(weight)

        return checkpoints.write(model, tmp_path, config, pack, chosen)

    return both


def gptq(mix):
    """The config, and each module's packer."""
    dynamic = {rf"+:.*experts\..*{re.escape(end)}$": settings for end, settings in mix.items()}
    config = checkpoints.gptq(**USUAL)[0] | {"dynamic": {"-:.*self_attn": {}, **dynamic}}

    def packer_of(name):
        own = next((settings for end, settings in mix.items() if name.endswith(end)), {})
        return checkpoints.gptq(**USUAL | own)[1]

    return config, packer_of


def experts_of(model):
    return model.model.layers[0].mlp.experts


def twin_of(model, folder):
    return type(model).from_pretrained(folder).to(model.device)


def assert_same_weights(model, twin):
    """To the bit. The channels inside an expert may have changed places."""
    ours, theirs = experts_of(model), experts_of(twin)
    assert type(ours) is PackedExperts

    def channels(gate_up, down):
        rows = torch.cat([*gate_up.chunk(2, dim=1), down.mT], dim=2)
        return [sorted(expert) for expert in rows.tolist()]

    got = channels(ours.gate_up.dequantized(), ours.down.dequantized())
    assert got == channels(theirs.gate_up_proj, theirs.down_proj)


def assert_same_experts(model, twin):
    """For a few tokens, and for those that are grouped."""
    for tokens in (1, 7):
        x = torch.randn(1, tokens, 64, dtype=torch.float16, device=model.device)
        got, expected = (each.model.layers[0].mlp(x) for each in (model, twin))
        torch.testing.assert_close(got, expected, rtol=0, atol=5e-3 * expected.abs().max().item())


@pytest.mark.parametrize(("mix", "kernel"), MIXES.values(), ids=MIXES)
def test_a_mix_loads_exactly_and_takes_the_kernels_from_init(mix, kernel, write, kgen):
    folder, twin_folder = write(*gptq(mix))
    model = library.load(folder, patched=False)
    twin = twin_of(model, twin_folder)
    assert_same_weights(model, twin)
    assert_same_experts(model, twin)

    assert kgen("init", "--model", folder).exit_code == kgen("render").exit_code == 0
    patch = library.patch(model, "generated", strict=True)
    assert_same_experts(model, twin)
    (name,) = (name for name in patch.calls if name.startswith("moe"))
    assert name.endswith(kernel) and patch.calls[name] == 2 and not patch.fallbacks


@pytest.mark.parametrize("orders", [1, 2])
def test_the_kernels_from_init_generate_with_an_activation_order(orders, write, kgen, launches):
    config, packer_of = gptq(MIXES["orders"][0])

    def reseeded(name):
        """A packer draws its order first, so an expert's projections can get the same one."""
        torch.manual_seed(int(name.split(".")[-2]))
        return packer_of(name)

    folder, twin_folder = write(config, reseeded if orders == 1 else packer_of)
    assert kgen("init", "--model", folder).exit_code == kgen("render").exit_code == 0
    model = library.load(folder, patched=False)
    twin, patch = twin_of(model, twin_folder), library.patch(model, "generated", strict=True)
    assert experts_of(model).gate_up.order.shape == (4, orders, 64)

    ids = torch.tensor([[5, 9, 2]], device=model.device)
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    got, expected = model.generate(ids, **options), twin.generate(ids, **options)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-2, atol=1e-2)
    assert launches["moe"] and launches["decode_attention"] and not patch.fallbacks


def test_fp8_blocks_and_rows_share_a_stack(write):
    blocks, pack_blocks = checkpoints.FORMATS["ct fp8 blocks"]()
    rows, pack_rows = checkpoints.FORMATS["ct fp8 rows"]()
    special = rows["config_groups"]["group_0"] | {"targets": [r"re:.*experts\.1\."]}
    blocks["config_groups"]["rows"] = special
    folder, twin = write(blocks, lambda name: pack_rows if "experts.1." in name else pack_blocks)
    model = library.load(folder, patched=False)
    assert experts_of(model).down.scheme == Scheme("fp8", 32)
    assert_same_weights(model, twin_of(model, twin))


def test_scales_of_several_dtypes_are_not_rounded(write):
    config, pack = checkpoints.gptq(**USUAL)

    def with_scales_in(dtype, weight):
        tensors, twin = pack(weight)
        return tensors | {"scales": tensors["scales"].to(dtype)}, twin

    dtypes = {"0": torch.bfloat16}
    folder, _ = write(
        config, lambda name: partial(with_scales_in, dtypes.get(name.split(".")[-2], torch.half))
    )
    stored = checkpoints.load_file(folder / "model.safetensors")
    scales = [
        stored[f"model.layers.0.mlp.experts.{e}.down_proj.scales"].T.float() for e in range(4)
    ]
    loaded = experts_of(library.load(folder, patched=False)).down.scales
    assert torch.equal(loaded.cpu(), torch.stack(scales))


def test_fp8_beside_integers_is_refused_by_name(write, kgen):
    floats, pack_floats = checkpoints.FORMATS["ct fp8 rows"]()
    integers, pack_integers = checkpoints.FORMATS["ct int4"]()
    special = {"targets": [r"re:.*2\.down_proj"], "format": "pack-quantized"}
    floats["config_groups"]["integers"] = integers["config_groups"]["group_0"] | special
    folder, _ = write(floats, lambda n: pack_integers if "2.down_proj" in n else pack_floats)
    with pytest.raises(library.KgenError, match=r"experts\.2\.down_proj is integers"):
        library.load(folder)
    assert_refused(kgen("init", "--model", folder), "experts.2.down_proj is integers")


def test_random_experts_with_an_activation_order_take_the_kernels(tiny_model, device):
    model = tiny_model("qwen3_moe", torch.float16, **SIZES)
    scheme = Scheme("int4", 32, act_order=True)
    random_weights.pack_experts(model, lambda name: scheme, torch.device(device))
    twin, patch = copy.deepcopy(model), library.patch(model, strict=True)
    assert_same_experts(model, twin)
    assert any(name.endswith("act_order") for name in patch.calls) and not patch.fallbacks
