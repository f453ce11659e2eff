import copy
import importlib
import sys
from collections import Counter

import pytest
import torch
from current_models import CONFIGS

from kgen.runtime import loader

TINY = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-4,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_FIVE_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2}
TINY_EXPERTS = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 32},
    "qwen2_moe": _FIVE_EXPERTS
    | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 48},
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "olmoe": _FIVE_EXPERTS | {"intermediate_size": 24, "head_dim": 16},
}
TINY_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 2}
MULTIMODAL = {
    "gemma3": {
        "text_config": TINY | {"final_logit_softcapping": 2.0},
        "vision_config": TINY_VISION | {"num_attention_heads": 2, "image_size": 4},
        "mm_tokens_per_image": 4,
    },
    "mistral3": {
        "text_config": TINY | {"model_type": "mistral"},
        "vision_config": TINY_VISION | {"num_attention_heads": 2, "head_dim": 8, "image_size": 4},
    },
    "qwen2_5_vl": {
        "text_config": TINY
        | {
            "hidden_size": 128,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "mrope_section": [4, 6, 6],
            },
        },
        "vision_config": TINY_VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 128},
        "image_token_id": 90,
        "vision_start_token_id": 91,
        "vision_end_token_id": 92,
    },
    "qwen3_vl": {
        "text_config": TINY
        | {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "mrope_section": [6, 5, 5],
            },
        },
        "vision_config": TINY_VISION
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]},
        "image_token_id": 90,
        "vision_start_token_id": 91,
        "vision_end_token_id": 92,
    },
}


def randomized(model, device):
    """No weight is left at 0 or 1, where mistakes would hide."""
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return model.to(device).eval()


@pytest.fixture
def tiny_model(device):
    """One of transformers' own models."""
    transformers = pytest.importorskip("transformers")

    def build(model_type="llama", dtype=torch.float32, **options):
        torch.manual_seed(0)
        keys = TINY | TINY_EXPERTS.get(model_type, {}) | options
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(keys))
        return randomized(
            transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), device
        )

    return build


@pytest.fixture
def current_model(device):
    """One of `current_models`, whose buffers are random too."""
    transformers = pytest.importorskip("transformers")

    from kgen.patcher.hf import building

    def build(name, dtype=torch.float32, **options):
        torch.manual_seed(0)
        keys = TINY | CONFIGS[name] | options
        if name == "muse_glimmer":  # it has a head only beside its vision tower
            vision = TINY_VISION | {"num_attention_heads": 2}
            keys = {"text_config": keys, "vision_config": vision, "projector_hidden_size": 16}
            keys["out_hidden_size"] = 64
        config = transformers.AutoConfig.for_model(name.split()[0], **copy.deepcopy(keys))
        model = building.from_config(config, dtype, "cpu")
        for path, buffer in model.named_buffers():
            if path.endswith(("bias", "layer_scalar")):
                buffer += torch.randn_like(buffer) * 0.2
        return randomized(model, device)

    return build


@pytest.fixture
def tiny_multimodal(device):
    transformers = pytest.importorskip("transformers")

    def build(model_type):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            model_type, **copy.deepcopy(MULTIMODAL[model_type])
        )
        return randomized(transformers.AutoModelForImageTextToText.from_config(config), device)

    return build


@pytest.fixture
def tokenizer():
    """Of one character for each token."""
    transformers = pytest.importorskip("transformers")

    from tokenizers import Tokenizer, decoders, models

    vocabulary = {"<pad>": 0, "<end>": 1} | {chr(30 + token): token for token in range(2, 96)}
    characters = Tokenizer(models.BPE(vocabulary, []))
    characters.decoder = decoders.Fuse()
    special = {"pad_token": "<pad>", "eos_token": "<end>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=characters, **special)


@pytest.fixture
def launches(monkeypatch):
    """Counts, by family, the launches of generated kernels that are loaded from here on."""
    counts = Counter()

    def load_counted(source, file_name):
        module = loader.load_source(source, file_name)
        launch, family = module._launch, source.split('family = "')[1].split('"')[0]

        def counted(*arguments, **keywords):
            counts[family] += 1
            return launch(*arguments, **keywords)

        module._launch = counted
        return module

    monkeypatch.setattr(loader, "load_once", load_counted)
    monkeypatch.setattr("kgen.runtime.just_in_time._modules", {})
    return counts


@pytest.fixture
def vendored(tmp_path, monkeypatch):
    """Imports the package `generated.model` of the folder that the command line runs in."""
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("generated.model")
    for name in [name for name in sys.modules if name.partition(".")[0] == "generated"]:
        del sys.modules[name]


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr("kgen.patcher.mixers.paged_kv.PAGE_SIZE", 16)
