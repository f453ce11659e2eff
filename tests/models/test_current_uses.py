"""The models of `current_models` vendored, trained, adapted and shown an image."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from current_models import CONFIGS, slow_except
from generating import EVERYTHING, GREEDY, assert_same_scores, left_padded, transformers
from support import assert_refused

import kgen as library

WITHOUT_KGEN = """
import pathlib, sys, torch, transformers
from kgen.runtime import interpreter
if sys.argv[1] == "cpu":
    interpreter.mend()
sys.modules |= {name: None for name in ("kgen", *sys.modules) if name.partition(".")[0] == "kgen"}

for folder in sys.argv[2:]:
    sys.path.insert(0, folder)
    from generated.model import patch

    config = transformers.AutoConfig.from_pretrained(f"{folder}/model")
    model = getattr(transformers, config.architectures[0]).from_pretrained(f"{folder}/model")
    ids = torch.tensor([[5, 9, 2]], device=model.to(sys.argv[1]).device)
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    expected, result = model.generate(ids, **options).logits, patch(model, strict=True)
    got = model.generate(ids, **options).logits
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    assert any(name.startswith(("decode_", "latent_")) for name in result.calls), str(result)
    sys.path.remove(folder)
    for name in [name for name in sys.modules if name.partition(".")[0] == "generated"]:
        del sys.modules[name]
"""


def adapted(model, targets):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, settings)


def steps(patch):
    return sum(n for name, n in patch.calls.items() if name.startswith(("decode_", "latent_")))


@pytest.mark.usefixtures("no_gradients")
@pytest.mark.parametrize("name", ["gemma4_text", "granitemoehybrid"])
def test_a_vendored_folder_has_all_its_parts(name, current_model, kgen, vendored, device):
    (model := current_model(name)).config.save_pretrained("model")
    assert kgen("init", "--model", "model").exit_code == kgen("render").exit_code == 0
    plain, patch = copy.deepcopy(model), vendored().patch(model, strict=True)
    assert_same_scores(model, plain, left_padded([[5, 9]], device) | {"max_new_tokens": 2})
    assert steps(patch)


@pytest.mark.slow
def test_each_vendored_folder_generates_without_kgen(
    current_model, kgen, tmp_path, monkeypatch, device
):
    for name in CONFIGS:
        current_model(name).save_pretrained(tmp_path / name / "model")
        monkeypatch.chdir(tmp_path / name)
        assert kgen("init", "--model", "model").exit_code == kgen("render").exit_code == 0
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", WITHOUT_KGEN, device, *CONFIGS]
    subprocess.run(command, check=True, env=environment, cwd=tmp_path)


@pytest.mark.parametrize("name", slow_except("deepseek_v3", "gemma4_text", "nemotron_h"))
def test_training_gives_transformers_gradients(name, current_model, device):
    model, ids = current_model(name).train(), torch.tensor([[5, 9, 2, 7, 3]], device=device)

    def gradients():
        loss = model(ids, labels=ids).loss
        return loss, torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)

    expected, patch = gradients(), library.patch(model, training=True, strict=True)
    torch.testing.assert_close(gradients(), expected, rtol=1e-3, atol=1e-4)
    assert "rmsnorm" in {name.split("_")[0] for name in patch.calls} and not patch.fallbacks
    has_plain_loss = not hasattr(model, "router_aux_loss_coef") and name != "muse_glimmer"
    assert any(each.startswith("linear_cross_entropy") for each in patch.calls) == has_plain_loss


@pytest.mark.parametrize("name", slow_except("gemma4_text"))
def test_a_folder_rolls_out_and_trains_under_autocast(name, current_model, kgen, vendored, device):
    (model := current_model(name)).config.save_pretrained("model")
    options = ("--paged", "--training", "--dtype", "bf16")
    assert kgen("init", "--model", "model", *options).exit_code == kgen("render").exit_code == 0
    ids = torch.tensor([[5, 9, 2]], device=device)
    with torch.autocast(device, torch.bfloat16):
        expected, patch = model(ids, labels=ids).loss, vendored().patch(model, training=True)
        model.generate(ids, max_new_tokens=2)
        loss = model.train()(ids, labels=ids).loss
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=0.02, atol=0)
    assert steps(patch) and any("backward" in each for each in patch.calls), str(patch)
    assert not patch.fallbacks, str(patch)


@pytest.mark.usefixtures("no_gradients")
def test_float32_heads_of_512_are_served_only_under_autocast(current_model, kgen, device):
    (model := current_model("gemma4_text", global_head_dim=512)).config.save_pretrained("model")
    assert_refused(kgen("init", "--model", "model", "--dtype", "fp32"), "shared memory")
    ids = torch.tensor([[5, 9]], device=device)
    expected, patch = model.generate(ids, max_new_tokens=2), library.patch(model, training=True)
    assert "shared memory" in patch.left["generate"]
    assert torch.equal(model.generate(ids, max_new_tokens=2), expected) and not steps(patch)
    with torch.autocast(device, torch.bfloat16):
        model.generate(ids, max_new_tokens=2)
    assert steps(patch) == 2


@pytest.mark.usefixtures("no_gradients", "small_pages")
@pytest.mark.parametrize("name", slow_except("glm4_moe_lite", "gemma4_text"))
def test_a_live_lora_takes_the_loop_of_a_folder(name, current_model, kgen, device):
    (model := current_model(name)).config.save_pretrained("model")
    options = ("--paged", "--lora", 2, "--dtype", "fp32")
    assert kgen("init", "--model", "model", *options).exit_code == kgen("render").exit_code == 0
    others = ("out_proj",) * name.startswith("nemotron_h")  # peft refuses it
    linears = [n for n, m in model.named_modules() if type(m) is torch.nn.Linear]
    targets = [
        n for n in linears if ".layers." in n and "vision" not in n and not n.endswith(others)
    ]
    plain = copy.deepcopy(model := adapted(model, targets))
    patch = library.patch(model, "generated", strict=True)
    assert_same_scores(model, plain, left_padded([[5], [7, 11]], device) | {"max_new_tokens": 2})
    assert steps(patch) and any(name.startswith("lora") for name in patch.calls)


@pytest.mark.usefixtures("no_gradients")
def test_a_lora_on_the_latents_up_projection_is_read_in_place(current_model, device):
    model = adapted(current_model("glm4_moe_lite", num_hidden_layers=1), ["kv_b_proj"])
    plain, patch = copy.deepcopy(model), library.patch(model, strict=True)
    for _ in range(2):
        assert_same_scores(model, plain, left_padded([[5, 9]], device) | {"max_new_tokens": 2})
        for name, weight in (*model.named_parameters(), *plain.named_parameters()):
            weight.mul_(-2 if "lora_B" in name else 1)
    assert steps(patch) == 2


@pytest.mark.usefixtures("no_gradients")
def test_gemma_4_prefills_an_image_itself_and_then_takes_the_loop(current_model, device):
    text = current_model("gemma4_text", use_bidirectional_attention="vision")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}
    vision = sizes | {"patch_size": 2, "pooling_kernel_size": 2}
    config = transformers.Gemma4Config(
        text_config=text.config.to_dict(), vision_config=vision, image_token_id=90
    )
    model = transformers.Gemma4ForConditionalGeneration(config).to(device).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    ids = torch.tensor([[5, 90, 90, 90, 90, 7]], device=device)
    places = torch.cartesian_prod(*[torch.arange(4, device=device)] * 2)[None]
    image = {"pixel_values": torch.rand(1, 16, 12, device=device), "image_position_ids": places}
    options = GREEDY | EVERYTHING | image | {"mm_token_type_ids": (ids == 90).int()}
    expected, patch = model.generate(ids, **options), library.patch(model)
    got = model.generate(ids, **options)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-3)
    assert steps(patch) == 2 * 3


@pytest.mark.usefixtures("no_gradients")
@pytest.mark.parametrize("name", slow_except("minimax_m2"))
def test_a_compiled_model_keeps_the_kernels(name, current_model, device):
    """Some hold a bias or a scalar in a buffer, which has a type of its own while it is traced."""
    torch.compiler.reset()
    model, ids = current_model(name), torch.tensor([[5, 9, 2]], device=device)
    expected, _ = model(ids).logits, library.patch(model, strict=True)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids).logits, expected, rtol=1e-3, atol=1e-3)


# With heads wide enough for Hopper's Gluon kernels.
WIDE_HEADS = {
    "glm4_moe_lite": dict.fromkeys(("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 64)
    | {"head_dim": 64, "v_head_dim": 128},
    "gpt_oss": {"head_dim": 64},
}


@pytest.mark.gpu
@pytest.mark.usefixtures("no_gradients")
@pytest.mark.parametrize(
    ("name", "rows", "sizes"),
    [pytest.param(name, 1, {}, id=name) for name in CONFIGS]
    + [pytest.param(n, r, s, id=f"wide {n} {r}") for n, s in WIDE_HEADS.items() for r in (1, 2)],
)
def test_bfloat16_is_as_near_float64_as_transformers_own(name, rows, sizes, current_model, device):
    """By the median token, since either may round a router's near tie the other way."""
    model = current_model(name, torch.bfloat16, **sizes)
    text = torch.randint(1, 96, (rows, 200), device=device)

    def logits(each):
        def follow(input_ids, scores):
            return torch.zeros_like(scores).scatter(1, text[:, input_ids.shape[1], None], 1)

        options = GREEDY | EVERYTHING | {"max_new_tokens": 130, "logits_processor": [follow]}
        return torch.cat(each.generate(text[:, :70], **options).logits)

    exact = copy.deepcopy(model).double()
    exact.set_experts_implementation("eager")  # grouped_mm takes no float64
    truth, theirs, patch = logits(exact), logits(model), library.patch(model, strict=True)
    errors = [(each - truth).norm(dim=1).median() for each in (logits(model), theirs)]
    assert errors[0] <= 1.5 * errors[1] and steps(patch) >= 129
