"""`generate_batch` runs the paged forward under transformers' own scheduler."""

import gc
import weakref

import pytest
import torch
from generating import VARIANTS, tokens_in_forwards, transformers

pytestmark = pytest.mark.usefixtures("small_pages")

TEXTS = [[*range(1, 41)], [5, 9, 2], [*range(1, 34), 7]]


@pytest.fixture(autouse=True)
def _no_flash_attention(monkeypatch):
    """transformers would fetch one from the hub for itself."""
    for version in "23":
        name = f"transformers.generation.continuous_batching.continuous_api.is_flash_attn_{version}"
        monkeypatch.setattr(f"{name}_available", lambda **_: False)


def settings(size=32, **options):
    kind = transformers.ContinuousBatchingConfig
    name = "page_size" if "page_size" in kind.__dataclass_fields__ else "block_size"
    own = kind(**{name: size}, num_blocks=12, max_batch_tokens=24, **options)
    config = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1, do_sample=False)
    return {"generation_config": config, "continuous_batching_config": own}


def generated(model, **options):
    results = model.generate_batch(TEXTS, progress_bar=False, **settings(**options)).values()
    return [(each.generated_tokens, each.logprobs) for each in results]


def test_it_gives_transformers_tokens_from_chunks_and_shared_blocks(pair):
    model, patch, plain = pair("qwen3")
    with tokens_in_forwards() as sizes:
        got = generated(model, return_logprobs=True)
    expected = generated(plain, return_logprobs=True)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    assert max(sizes) == 24 and not patch.fallbacks
    assert {"prefill", "decode"} <= {name.split("_")[0] for name in patch.calls}
    assert model.config._attn_implementation == plain.config._attn_implementation


@pytest.mark.parametrize(
    ("model_type", "size", "reason"),
    [("mistral", 32, "full attention"), ("llama", 24, "no multiple of 16")],
)
def test_a_cache_that_the_kernels_cannot_read_is_left(model_type, size, reason, pair):
    model, patch, plain = pair(model_type, num_hidden_layers=1, **VARIANTS[model_type])
    assert generated(model, size=size) == generated(plain, size=size)
    assert any(reason in each for each in patch.fallbacks)


def test_a_server_follows_changes_of_its_model_and_frees_its_cache(pair):
    def negate(module):
        module.weight.data = -module.weight.data

    def hook(module):
        module.register_forward_hook(lambda _, __, result: -result)

    (model, patch, plain), answers = pair(num_hidden_layers=1), ([], [])
    gc.disable()
    try:
        for each, own in zip((plain, model), answers, strict=True):
            with each.continuous_batching_context_manager(**settings()) as manager:
                for change in (id, negate, hook):
                    change(each.model.layers[0].mlp.down_proj)
                    manager.add_request([5, 9, 2])
                    own.append(manager.get_result(timeout=100).generated_tokens)
                cache = weakref.ref(manager.batch_processor.cache)
            del manager
        assert cache() is None
    finally:
        gc.enable()
    assert answers[0] == answers[1] and answers[0][0] != answers[0][1]
    assert any("hook" in each for each in patch.fallbacks)
