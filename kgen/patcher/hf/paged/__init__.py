"""Gives `generate` pages for many sequences, and `generate_batch` the same forward."""

from typing import Any

import torch

from ...engine import Snapshot
from ...engine.paged.runner import PagedDecoder
from ...report import Patch
from .. import guard
from ..generation.generate import Generate
from ..generation.sampler import Sampler
from ..generation.steps import Steps
from ..swap import Forward
from ..walk import Walk
from . import continuous, prompts
from .changes import Changes
from .kernels import PagedKernels
from .sampler import PagedSampler
from .steps import PagedSteps


def swap_all(walk: Walk) -> None:
    walk.context.generate = PagedGenerate


class PagedGenerate(Generate):
    def __init__(self, walk: Walk, name: str, model: Any) -> None:
        super().__init__(walk, name, model)
        self._paged = PagedKernels(walk.context)
        if continuous.ENTRY_POINT not in vars(model):
            Forward(walk.patch, model, self._manager, continuous.ENTRY_POINT).install()

    def _loop(self, steps: Steps, sampler: Sampler, *call: Any) -> Any:
        input_ids, criteria, config, _ = call
        rows = prompts.unpadded(steps, input_ids, config)
        if rows is None:
            return super()._loop(steps, sampler, *call)
        if isinstance(found := self._paged.snapshot(steps.snapshot), str):
            if steps.snapshot.dtype != steps.snapshot.like.dtype:  # only pages serve autocast
                steps.decline(found)
            return super()._loop(steps, sampler, *call)
        own = PagedSampler(sampler)
        paged: Any = PagedSteps(steps, *found, self._rebinder.bound, rows, own, criteria, config)
        return super()._loop(paged, paged, *call)

    def _manager(self, patch: Patch, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        manager = getattr(type(model), continuous.ENTRY_POINT)(model, *arguments, **keywords)
        given = (*arguments, *keywords.values())
        wants_sync = any(getattr(each, "use_async_batching", None) is False for each in given)
        continuous.take_over(patch, manager, self._inspect, wants_sync)
        return manager

    def _inspect(self, patch: Patch, model: Any) -> tuple[Snapshot, PagedDecoder, Changes] | str:
        if continuous.ENTRY_POINT not in vars(model):
            return "its patch was undone"
        with torch.no_grad():
            if isinstance(found := guard.context() or self._rebinder.inspect(patch, model), str):
                return found
        if isinstance(paged := self._paged.snapshot(found), str):
            return paged
        return *paged, Changes(model, found, self._rebinder.bound)
