"""No call of `generate` changes what a later one gives."""

import copy

import pytest
import torch
from generating import GREEDY, assert_generates_alike, step_count

from kgen.patcher.engine import graphs, session


@pytest.fixture
def padded_prefill(kept_sessions, device, monkeypatch):
    """Only a GPU pads prompts and keeps their buffers. This does so without the graphs."""
    if device == "cpu":
        monkeypatch.setattr(session, "pool_for", lambda seen, last: object())
        monkeypatch.setattr(
            graphs.Graph, "run", lambda graph, work, kernels, _: graph._eagerly(work, kernels)
        )
        monkeypatch.setattr(session, "_ROUND_TOKENS", 8)


@pytest.mark.parametrize("overflowing", [11, 0], ids=["an earlier prompt's", "the padding's"])
@pytest.mark.usefixtures("padded_prefill")
def test_a_token_that_overflows_spoils_only_its_own_prompt(overflowing, pair, device):
    model, patch, plain = pair(num_hidden_layers=1)
    for each in (model, plain):
        each.model.embed_tokens.weight.data[overflowing] = torch.inf
    spoiled = torch.tensor([[5, 9, 12, overflowing, overflowing]], device=device)
    mask = torch.ones_like(spoiled)
    for _ in range(3 if device == "cuda" else 1):  # eagerly, captured, and replayed
        model.generate(spoiled, attention_mask=mask, max_new_tokens=1)
        assert_generates_alike(model, plain, input_ids=spoiled[:, :3], max_new_tokens=1)
    assert not patch.fallbacks


@pytest.mark.usefixtures("kept_sessions")
def test_a_kept_session_forgets_the_last_calls_padding(pair, device):
    model, patch, plain = pair("mistral", sliding_window=6, num_hidden_layers=1)
    ids = torch.tensor([[5, 9, 12, 7, 3]], device=device)
    for mask in ([1, 0, 0, 1, 0], [1, 1, 1, 1, 1], [0, 0, 1, 1, 1]):
        options = {"attention_mask": ids.new_tensor([mask]), "max_new_tokens": 3}
        assert_generates_alike(model, plain, input_ids=ids, **options)
    assert step_count(patch, layers=1) == 6


@pytest.mark.parametrize("limit", [3, 7], ids=["past its limit", "at its limit"])
def test_dynamic_rope_remembers_no_step_past_the_end(limit, pair, device):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model, patch, plain = pair(
        rope_parameters=rope, max_position_embeddings=limit, num_hidden_layers=1
    )
    ids = torch.tensor([[7, 11, 3, 8, 4]], device=device)
    end = int(copy.deepcopy(plain).generate(ids, **GREEDY | {"max_new_tokens": 3})[0, -1])
    assert_generates_alike(model, plain, input_ids=ids, max_new_tokens=9, eos_token_id=end)
    ours, theirs = model.model.rotary_emb, plain.model.rotary_emb
    assert ours.max_seq_len_cached == theirs.max_seq_len_cached == 7
    assert torch.equal(ours.inv_freq, theirs.inv_freq) and not patch.fallbacks
