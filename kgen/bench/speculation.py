"""Times speculative decoding inside a worker.

Random weights accept no draft, so the benchmark decides how many each check accepts. All else runs
as it does for a user. What a real model accepts depends on its weights and on the text.
"""

import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from kgen import api
from kgen.bench.generation import snapshot_of, wall_us
from kgen.bench.results import Drafted, ModelJob
from kgen.patcher.engine.speculation.choice import Choice
from kgen.patcher.engine.speculation.length import DraftLength
from kgen.patcher.hf.speculation import mtp
from kgen.planner import building, drafts

_CHECKED = 4  # drafts, in the check whose cost is timed
_PERIOD = 64  # checks, after which the numbers that they accept repeat
_LOOKUP = {"prompt_lookup_num_tokens": 10}


@torch.no_grad()
def measure(job: ModelJob) -> Iterator[Drafted]:
    model = building.build(job.document, "cuda")
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    layer = drafts.mtp_layer(model, snapshot_of(model).decoder, job.document, "cuda")
    name, way = ("prompt lookup", _LOOKUP) if layer is None else ("MTP", {"use_mtp": True})
    schedule = torch.zeros(_PERIOD, dtype=torch.int64, device="cuda")
    with api.patch(model, strict=True) as patch, _accepting(schedule):
        for batch in job.batches:
            prompt = torch.randint(1, model.lm_head.out_features, (batch, job.context)).cuda()

            def timed(what: str, prompt: Any = prompt, **options: Any) -> Drafted:
                call = partial(model.generate, prompt, do_sample=False, **options)
                call(max_new_tokens=job.tokens)  # which compiles and captures
                first = min(wall_us(partial(call, max_new_tokens=1)) for _ in range(3))
                patch.checks.clear()
                times = [wall_us(partial(call, max_new_tokens=job.tokens)) for _ in range(3)]
                whole, gained = statistics.median(times), [*patch.checks.elements()]
                token_us = (whole - first) / (job.tokens - 1)
                return Drafted(len(prompt), what, statistics.fmean(gained or [1]), whole, token_us)

            yield timed("no drafts")
            schedule.zero_()
            with mock.patch.object(DraftLength, "next", lambda _: _CHECKED):
                yield timed(f"always {_CHECKED} wrong drafts of prompt lookup", **_LOOKUP)
            for tokens in job.accepted:
                schedule.copy_(torch.tensor(accepted_drafts(tokens)))
                with mock.patch.object(mtp, "load", lambda *_: layer):
                    yield timed(f"{name}, set to {tokens:g}", **way)


def accepted_drafts(tokens: float) -> list[int]:
    """For each check, if up to three drafts or more all have one chance, and it gains `tokens`."""
    most, chances = max(math.ceil(tokens), 3), torch.linspace(0, 1, 1001)[:, None]
    at_least = chances ** torch.arange(1, most + 1)
    best = at_least[(at_least.sum(1) + 1 - tokens).abs().argmin()]
    order = torch.randperm(_PERIOD, generator=torch.Generator().manual_seed(0))
    counts: list[int] = ((order[:, None] + 0.5) / _PERIOD < best).sum(1).tolist()
    return counts


@contextmanager
def _accepting(schedule: torch.Tensor) -> Iterator[None]:
    checks, real = schedule.new_zeros(1), Choice.accepted

    def accepted(choice: Choice, launch: Any, drafted: torch.Tensor, tokens: Any) -> Any:
        found = real(choice, launch, drafted, tokens)
        if len(drafted):
            found.copy_(schedule[checks.add_(1) % _PERIOD].clamp_(max=len(drafted)))
        return found

    with mock.patch.object(Choice, "accepted", accepted):
        yield
