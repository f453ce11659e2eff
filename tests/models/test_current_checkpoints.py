"""`kgen.load` on FP4, and on quantized checkpoints of the models of `current_models`."""

from functools import partial

import pytest
import torch
from generating import EVERYTHING, GREEDY

import kgen as library
from kgen.patcher.quantized.experts import PackedExperts
from kgen.patcher.quantized.modules import PackedLinear

pytestmark = pytest.mark.usefixtures("no_gradients")

import checkpoints  # noqa: E402
from checkpoints import FORMATS  # noqa: E402

EXPERTS = "model.layers.0.mlp.experts"
LATENT = {"v_head_dim": 16}  # packed rows need a multiple of 32 columns
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
MAMBA = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "moe", "attention"]}
CHECKPOINTS = {
    "NVFP4": ("minimax_m2", {"num_hidden_layers": 1}, checkpoints.fp4),
    "ModelOpt's NVFP4": ("nemotron_h", MAMBA, checkpoints.modelopt_nvfp4),
    "MXFP4": ("gemma4_unified_text", ONE_LAYER, partial(checkpoints.fp4, "mxfp4")),
    "FP8 in stacks": (
        "mistral4",
        LATENT | {"num_hidden_layers": 1, "first_k_dense_replace": 0},
        FORMATS["fp8 tensor"],
    ),
    "int4": ("gemma4_text", ONE_LAYER, FORMATS["ct int4"]),
}
SLOW_CHECKPOINTS = {
    f"{format}, {name}": (name, options, make)
    for name, options in {
        "deepseek_v3": LATENT,
        "gemma4_text": {},
        "gemma4_text small": {"hidden_size_per_layer_input": 32},
        "glm4_moe": {},
        "glm4_moe_lite": LATENT,
        "granitemoehybrid dense": {},
        "lfm2_moe": {},
        "minimax_m2": {},
        "mistral4": LATENT,
        "muse_glimmer": {},
        "nemotron_h": {},
        "nemotron_h latent": {},
    }.items()
    for format, make in {
        "FP8": FORMATS["ct fp8 rows"],
        "int4": FORMATS["ct int4"],
        "NVFP4": checkpoints.fp4,
    }.items()
}


def is_projection(module):
    ends = ("_proj_with_mqa", "per_layer_input_gate", "per_layer_projection")
    return checkpoints.is_projection(module) or module.endswith(ends) or ".shared_mlp." in module


def pack_stacks(folder, twin_folder, pack, one_by_one):
    """transformers saves some models' experts in stacks, which quantizers may take apart."""
    tensors, plain = (checkpoints.load_file(f / "model.safetensors") for f in (folder, twin_folder))
    for name in [name for name in plain if ".experts." in name and plain[name].ndim == 3]:
        path, _, stack = name.rpartition(".")
        names = ["gate_proj", "up_proj"] if stack == "gate_up_proj" and one_by_one else [stack]
        weights = tensors.pop(name).unflatten(1, (len(names), -1)).flatten(0, 1)
        owns, twins = zip(*map(pack, weights), strict=True)
        plain[name] = torch.stack(twins).view_as(plain[name]).to(weights.dtype)
        if not one_by_one:
            tensors[name] = torch.stack([own["weight"] for own in owns])
            tensors[f"{name}_scale_inv"] = torch.stack([own["weight_scale"] for own in owns])
            continue
        for index, own in enumerate(owns):
            module = f"{path}.{index // len(names)}.{names[index % len(names)]}"
            tensors |= {f"{module}.{role}": each for role, each in own.items()}
    checkpoints.save(tensors, folder)
    checkpoints.save(plain, twin_folder)


def assert_same_weights(model, twin):
    """To the bit."""
    for name, expected in twin.state_dict().items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, PackedLinear) and attribute == "weight":
            got = module.dequantized()
        elif isinstance(module, PackedExperts) and attribute.endswith("_proj"):
            got = (module.down if attribute == "down_proj" else module.gate_up).dequantized()
            got = got.mT if twin.get_submodule(path).is_transposed else got
        elif isinstance(module, PackedExperts):
            got = getattr(module, attribute.replace("_proj", ""))
        else:
            got = getattr(module, attribute)
        assert got.dtype == expected.dtype and torch.equal(got, expected), name


def assert_loads_as_its_twin(folder, twin_folder, kgen):
    """With the kernels that `init` plans from its config."""
    model = library.load(folder, patched=False)
    twin = type(model).from_pretrained(twin_folder).to(model.device)
    assert_same_weights(model, twin)
    experts = [each for path, each in model.named_modules() if path.endswith(".experts")]
    assert all(isinstance(each, PackedExperts) for each in experts)

    ids = torch.tensor([[5, 9, 2]], device=model.device)
    options = GREEDY | EVERYTHING | {"max_new_tokens": 2, "sequence_bias": [[[7], 100.0]]}
    expected = torch.cat(twin.float().generate(ids, **options).logits)
    unpatched = model(ids).logits[0, -1]
    assert (unpatched - expected[0]).norm() < 0.05 * expected[0].norm()
    assert kgen("init", "--model", folder).exit_code == kgen("render").exit_code == 0
    patch = library.patch(model, "generated", strict=True)
    got = torch.cat(model.generate(ids, **options).logits)
    assert (got - expected).norm() < 0.05 * expected.norm()
    assert any(name.startswith(("decode_attention", "latent_attention")) for name in patch.calls)
    return patch


@pytest.mark.parametrize(
    ("name", "options", "make"),
    [
        *(pytest.param(*each, id=name) for name, each in CHECKPOINTS.items()),
        *(pytest.param(*c, id=n, marks=pytest.mark.slow) for n, c in SLOW_CHECKPOINTS.items()),
    ],
)
def test_a_checkpoint_gives_its_twins_weights_and_logits(
    name, options, make, current_model, tmp_path, kgen
):
    config, pack = make()
    # compressed-tensors expands FP4 in bfloat16, and the others in the dtype of their scales.
    dtype = torch.bfloat16 if "fp4" in str(config).lower() else torch.float16
    model = current_model(name, dtype, **options).cpu()
    folders = checkpoints.write(model, tmp_path, config, pack, is_projection)
    pack_stacks(*folders, pack, one_by_one=config["quant_method"] != "fp8")
    patch = assert_loads_as_its_twin(*folders, kgen)
    assert any(name.startswith("quantized_gemm") for name in patch.calls)


@pytest.mark.parametrize("make", [checkpoints.fp4, checkpoints.modelopt_nvfp4])
@pytest.mark.parametrize("global_scale", [None, 7864.32, 5617.3716])
def test_nvfp4_has_its_makers_bits_for_any_global_scale(
    make, global_scale, current_model, tmp_path
):
    """In linear layers and in experts, also after a copy and a cast.

    With the given scales, a reciprocal would round some weights to another bfloat16.
    """
    model = current_model("minimax_m2", torch.bfloat16, num_hidden_layers=1).cpu()
    config, pack = make(global_scale=global_scale)
    folders = checkpoints.write(model, tmp_path, config, pack, is_projection)
    pack_stacks(*folders, pack, one_by_one=True)
    model, other = (library.load(folders[0], patched=False).cpu() for _ in range(2))
    twin = type(model).from_pretrained(folders[1])
    assert_same_weights(model, twin)

    for tensor in other.state_dict().values():
        tensor.zero_()
    other.load_state_dict(model.state_dict())
    assert_same_weights(other.float().bfloat16(), twin)


@pytest.mark.parametrize("global_scale", [None, 3.0, 1234.567])
def test_nvfp4_is_divided_as_by_compressed_tensors_in_float32(global_scale, tiny_model, tmp_path):
    """Rounding to bfloat16 hides most differences."""
    config, pack = checkpoints.fp4(global_scale=global_scale)
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme

    model = tiny_model("llama", torch.bfloat16, num_hidden_layers=1).cpu()
    folder, _ = checkpoints.write(model, tmp_path, config, pack)
    stored, path = checkpoints.load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj"
    got = library.load(folder, patched=False).get_submodule(path).dequantized(torch.float32)
    values = unpack_fp4_from_uint8(stored[f"{path}.weight_packed"], *got.shape)
    scales, whole = stored[f"{path}.weight_scale"].float(), stored[f"{path}.weight_global_scale"]
    form = preset_name_to_scheme("NVFP4", ["Linear"]).weights
    assert torch.equal(got.cpu(), dequantize(values, scales, args=form, global_scale=whole))


def granite_mixture(model, folder, config, pack, one_by_one):
    """It is saved with each stack as one weight, which llm-compressor packs as one tall matrix."""
    folders = checkpoints.write(model.cpu(), folder, config, pack, is_projection)
    tensors, plain = (checkpoints.load_file(each / "model.safetensors") for each in folders)
    for name in [name for name in plain if ".block_sparse_moe." in name and plain[name].ndim == 3]:
        stack, (block, module, _) = tensors.pop(name), name.rsplit(".", 2)
        if one_by_one:
            names = ["gate_proj", "up_proj"] if module == "input_linear" else ["down_proj"]
            paths = [f"{block}.experts.{i}.{each}" for i in range(len(stack)) for each in names]
            owns, twins = zip(*map(pack, stack.flatten(0, 1).chunk(len(paths))), strict=True)
        else:
            paths, (own, *twins) = [f"{block}.{module}"], pack(stack.flatten(0, 1))
            owns = [{role: each.unflatten(0, (len(stack), -1)) for role, each in own.items()}]
        for path, own in zip(paths, owns, strict=True):
            tensors |= {f"{path}.{role}": each for role, each in own.items()}
        plain[name] = torch.cat(twins).view_as(stack).to(stack.dtype)
    checkpoints.save(tensors, folders[0])
    checkpoints.save(plain, folders[1])
    return folders


@pytest.mark.parametrize(
    ("format", "one_by_one"), [("ct fp8 rows", False), ("ct fp8 rows", True), ("ct int4", True)]
)
def test_granites_quantized_experts(format, one_by_one, current_model, tmp_path, kgen):
    model = current_model("granitemoehybrid", torch.float16)
    folders = granite_mixture(model, tmp_path, *FORMATS[format](), one_by_one)
    patch = assert_loads_as_its_twin(*folders, kgen)
    assert any(name.startswith("moe") and format.split()[1] in name for name in patch.calls)


def test_integers_in_stacks_are_refused(current_model, tmp_path):
    model = current_model("granitemoehybrid", torch.float16, num_local_experts=2)
    folder, _ = granite_mixture(model, tmp_path, *FORMATS["ct int4"](), one_by_one=False)
    with pytest.raises(library.KgenError, match="stored in stacks, which need MXFP4 or FP8"):
        library.load(folder, patched=False)


@pytest.fixture
def gpt_oss(current_model, tmp_path):
    """The folders of a checkpoint in the published layout, and of its twin."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    layers = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    model = current_model("gpt_oss", torch.bfloat16, **layers, intermediate_size=96).cpu()
    folder, twin, stored = tmp_path / "quantized", tmp_path / "twin", {}
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        count, k, n = (stack := model.get_parameter(name)).shape
        blocks = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
        stack.copy_(convert_moe_packed_tensors(blocks, scales))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    model.save_pretrained(twin)
    model.config.save_pretrained(folder)
    plain = {n: each for n, each in model.state_dict().items() if f"{n}_blocks" not in stored}
    checkpoints.save(plain | stored, folder)
    left_out = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": [*left_out, "lm_head"]}
    checkpoints.edit_config(folder, quantization_config=config)
    return folder, twin


def test_gpt_oss_gives_transformers_weights_and_stays_packed(gpt_oss, kgen):
    patch = assert_loads_as_its_twin(*gpt_oss, kgen)
    assert any(name.startswith("moe") and "mxfp4" in name for name in patch.calls)
    stored = checkpoints.load_file(gpt_oss[0] / "model.safetensors")
    held = library.load(gpt_oss[0], patched=False).state_dict()
    assert sum(each.nbytes for each in held.values()) == sum(t.nbytes for t in stored.values())


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("down_proj_scales", lambda scales: scales.fill_(255), "not finite"),
        ("gate_up_proj_blocks", lambda blocks: blocks[:, 2:], "asks for U8"),
        ("down_proj_bias", None, "missing"),
        ("gate_up_proj_scales", None, "missing"),
    ],
)
def test_a_damaged_stack_is_named(name, change, words, gpt_oss):
    tensors = checkpoints.load_file(gpt_oss[0] / "model.safetensors")
    old = tensors.pop(path := f"{EXPERTS}.{name}")
    checkpoints.save(tensors | ({path: change(old.clone())} if change else {}), gpt_oss[0])
    with pytest.raises(library.KgenError) as caught:
        library.load(gpt_oss[0], patched=False)
    assert name in str(caught.value) and words in str(caught.value)
