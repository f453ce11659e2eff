"""Gives `generate` speculative decoding, in each of the ways that transformers asks for it."""

import copy
from functools import partial
from typing import Any

import torch

from ...engine.speculation.drafter import Drafter
from ...errors import UnsupportedError
from ...report import Patch
from ..generation import generate, loop
from ..generation.sampler import Sampler
from ..generation.steps import Steps
from ..paged import PagedGenerate, prompts
from ..walk import Walk
from .drafters import Drafters
from .steps import DraftedSteps, why_without_drafts

# Without these, transformers prepares an ordinary call, which may be of any model and any batch.
_REQUESTS = {"prompt_lookup_num_tokens": None, "use_mtp": False}


def swap_all(walk: Walk) -> None:
    walk.context.generate = SpeculativeGenerate


class SpeculativeGenerate(PagedGenerate):
    def __init__(self, walk: Walk, name: str, model: Any) -> None:
        super().__init__(walk, name, model)
        self._drafters = Drafters(walk.context)

    def _keywords(self, patch: Patch, model: Any, config: Any, given: dict[str, Any]) -> Any:
        if generate.mode_of(config) != "assisted generation":
            return super()._keywords(patch, model, config, given)
        if config.assistant_model is not given.get("assistant_model"):
            return "its assistant is not passed by keyword"
        try:
            with torch.no_grad():
                if isinstance(found := self._rebinder.inspect(patch, model), str):
                    return found
                drafter = self._drafters.asked_for(config, model, found)
        except UnsupportedError as reason:
            return str(reason)
        decode = partial(self._decode, patch, partial(self._draft, drafter), found)
        return _without_requests(given) | {"custom_generate": decode}

    def _draft(self, drafter: Drafter, steps: Steps, sampler: Sampler, *call: Any) -> Any:
        input_ids, criteria, config, streamer = call
        rows = prompts.text(steps, input_ids)
        if reason := why_without_drafts(steps, sampler, rows, config):
            steps.patch.count_fallback(steps.model, f"{reason}, so its steps had no drafts")
            return self._loop(steps, sampler, *call)
        target = self._drafters.target(steps.snapshot)
        own: Any = DraftedSteps(steps, sampler, target, self._rebinder.bound, drafter, rows, config)
        # On the device, the loop's own small tensors would queue behind the round that runs ahead.
        ids = input_ids if any(steps.custom) else input_ids.cpu()
        return loop.run(own, own, ids, criteria, config, streamer).to(input_ids.device)


def _without_requests(keywords: dict[str, Any]) -> dict[str, Any]:
    plain = {n: _REQUESTS.get(n, v) for n, v in keywords.items() if n != "assistant_model"}
    if keywords.get("generation_config") is not None:
        plain["generation_config"] = copy.copy(keywords["generation_config"])
        vars(plain["generation_config"]).update(_REQUESTS)
    return plain
