"""Whatever a maker can write loads right or is refused by name, and `kgen init` agrees."""

import json
import shutil

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import kgen as library
from kgen.patcher.quantized.modules import PackedLinear
from kgen.planner import config

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("no_gradients")

import checkpoints  # noqa: E402
from drawn_checkpoints import MAKERS, either  # noqa: E402

# What checkpoints call a part of a module's path, where transformers has renamed it since.
RENAMED = {
    "llama": {},
    "mixtral": {
        ".block_sparse_moe.": ".mlp.",
        ".w1": ".gate_proj",
        ".w2": ".down_proj",
        ".w3": ".up_proj",
    },
    "mistral3": {"language_model.model.": "model.language_model."},
}


@pytest.fixture
def originals(tiny_model, tiny_multimodal, tmp_path):
    """Plain models, with their config.json and their tensors as they save them."""
    sizes = {"intermediate_size": 64, "num_attention_heads": 2}
    multimodal = tiny_multimodal("mistral3").config
    multimodal.text_config.update(sizes)
    models = {
        "llama": tiny_model("llama", **sizes),
        "mixtral": tiny_model("mixtral", num_local_experts=2, **sizes),
        "mistral3": transformers.AutoModelForImageTextToText.from_config(multimodal),
    }
    found = {}
    for kind, model in models.items():
        model.half().save_pretrained(tmp_path / kind)
        table = json.loads((tmp_path / kind / "config.json").read_text())
        found[kind] = model, table, checkpoints.load_file(tmp_path / kind / "model.safetensors")
    return found


def path_of(name, kind):
    for old, new in RENAMED[kind].items():
        name = name.replace(old, new)
    return name


def write_configs(folder, table, quantization, files):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    files = {"config.json": table | {"quantization_config": quantization}, **files}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def assert_same_weights(model, twin):
    for path, module in twin.named_modules():
        if path.endswith(".experts"):  # whose rows may lie in another order
            x = torch.randn(4, 64).half()
            routes = torch.tensor([[0], [1], [1], [0]]), torch.ones(4, 1).half()
            got, expected = model.get_submodule(path)(x, *routes), module(x, *routes)
            assert (got - expected).float().norm() < 3e-3 * expected.float().norm(), path
        elif type(module) is torch.nn.Linear:
            ours = model.get_submodule(path)
            got = ours.dequantized() if type(ours) is PackedLinear else ours.weight
            assert torch.equal(got, module.weight), path


@pytest.mark.parametrize("maker", MAKERS, ids=lambda maker: maker.__name__)
def test_a_checkpoint_loads_right_or_is_refused_by_name(maker, originals, tmp_path, pytestconfig):
    folder = tmp_path / "drawn"

    @settings(
        max_examples=100 if pytestconfig.getoption("--slow") else 8,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        kind = data.draw(either(list(originals)))
        original, table, tensors = originals[kind]
        modules = [name.removesuffix(".weight") for name in sorted(tensors)]
        modules = [name for name in modules if checkpoints.is_projection(name)]
        second = data.draw(st.sets(either(modules), max_size=3))
        dense = [name for name in modules if "experts" not in name and name not in second]
        plain = data.draw(st.sets(either(dense), max_size=2))
        spell = data.draw(either([str, lambda name: path_of(name, kind)]))
        drawn = data.draw(maker(sorted(map(spell, plain)), sorted(map(spell, second))))
        is_only_beside = bool(drawn.beside(drawn.config)) and data.draw(st.booleans())

        def state(quantization):
            in_config = None if is_only_beside else quantization
            write_configs(folder, table, in_config, drawn.beside(quantization))

        for keys in [*drawn.unsupported, {"key_of_a_later_version": False}]:
            state(drawn.config | keys)
            for read in (library.load, config.read):
                with pytest.raises(library.KgenError, match=next(iter(keys))):
                    read(str(folder))

        state(drawn.config)
        from_config = config.read(str(folder))
        stored, expanded = dict(tensors), dict(tensors)
        for name in sorted(set(modules) - plain):
            pack = drawn.pack_second if name in second else drawn.pack
            own, twin = pack(stored.pop(f"{name}.weight"))
            stored |= {f"{name}.{role}": tensor for role, tensor in own.items()}
            expanded[f"{name}.weight"] = twin.half()
        checkpoints.save(stored, folder)

        model = library.load(folder, device="cpu", patched=False)
        twin = type(original).from_pretrained(None, config=original.config, state_dict=expanded)
        assert_same_weights(model, twin)
        planned = config.read(str(folder))
        for path, module in model.named_modules():
            if type(module) in (PackedLinear, torch.nn.Linear):
                # Only the tensors show that a quantizer passed over a vision tower.
                is_text = "language" in path or kind != "mistral3" or path == "lm_head"
                found = {
                    each.quant_config.scheme_of(path)
                    for each in [planned, from_config][: 1 + is_text]
                }
                assert found == {getattr(module, "scheme", None)}, path

    check()
