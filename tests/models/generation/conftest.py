import copy

import pytest
import torch

import kgen
from kgen.patcher.engine import store


@pytest.fixture
def prompt(device):
    """Padded on the left."""
    ids = torch.tensor([[0, 0, 5, 9, 12], [7, 11, 3, 8, 4]], device=device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.fixture
def pair(tiny_model):
    """A patched model with its patch, and its twin without one."""

    def build(*arguments, **options):
        model = tiny_model(*arguments, **options)
        plain = copy.deepcopy(model)
        return model, kgen.patch(model), plain

    return build


@pytest.fixture
def kept_sessions(monkeypatch):
    """A tiny model too keeps its KV cache and graphs for the next call."""
    monkeypatch.setattr(store, "_KEPT_SHARE", 100)
