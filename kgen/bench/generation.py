"""Times a model's `generate` and its decode step, with and without kernels, inside a worker."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kgen import api
from kgen.bench import measure
from kgen.bench.results import COMPILED, TRANSFORMERS, Generation, ModelJob, ModelRow
from kgen.kit.errors import KgenError
from kgen.patcher.decoder import Decoder
from kgen.patcher.engine import Snapshot, store
from kgen.patcher.engine.paged.memory import Memory
from kgen.patcher.engine.paged.runner import PagedDecoder
from kgen.patcher.engine.paged.scheduler import Scheduler
from kgen.patcher.engine.session import Session, pool_for
from kgen.patcher.errors import UnsupportedError
from kgen.patcher.hf.context import Context
from kgen.patcher.hf.generation import adapters, caches
from kgen.patcher.hf.generation.binding import BoundModel
from kgen.patcher.hf.guard import CACHE_NAMES
from kgen.patcher.hf.paged.kernels import PagedKernels
from kgen.patcher.parts import table_of
from kgen.planner import building
from kgen.runtime import features
from kgen.runtime.sources import JustInTime, project_root

_TIMED_STEPS = 32
_PREFILL_TOKENS = 2000
_GREEDY = {"do_sample": False}
_TOP_P = {"do_sample": True, "temperature": 0.6, "top_k": 0, "top_p": 0.9}


@torch.no_grad()
def measure_model(job: ModelJob) -> Iterator[ModelRow]:
    bytes_per_us = measure.limits().bytes_per_us
    torch.cuda.empty_cache()
    model = building.build(job.document, "cuda")
    snapshot = snapshot_of(model)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)  # every row runs to the end

    # Without kernels a packed layer is unpacked for each call, which is no peer to time.
    without = (TRANSFORMERS, COMPILED) if job.document.quant_config else job.without

    for batch in job.batches:
        prompt = torch.randint(1, model.lm_head.out_features, (batch, job.context), device="cuda")
        found, prefills = {}, {}
        with api.patch(model, strict=True):
            found["kgen"] = _generation(model, prompt, job.tokens, 5, _GREEDY)
            found["kgen, top-p"] = _generation(model, prompt, job.tokens, 5, _TOP_P)
            prefills["kgen"] = _prefill_us(model)
            step, moved = open_step(snapshot, prompt)
        if TRANSFORMERS not in without:
            found[TRANSFORMERS] = _generation(model, prompt, job.tokens, 1, _GREEDY)
            prefills[TRANSFORMERS] = _prefill_us(model)
        step_us = statistics.median(step() for _ in range(5))
        del step
        if COMPILED not in without:
            static = _GREEDY | {"cache_implementation": "static"}
            found[COMPILED] = _generation(model, prompt, job.tokens, 3, static)
        yield ModelRow(batch, step_us, moved / bytes_per_us, found, prefills)


def snapshot_of(model: Any) -> Snapshot:
    context = Context(JustInTime(), table_of(features.everything(project_root(Path.cwd()))))
    context.adapters = adapters
    try:
        if not isinstance(context.part_of(model), Decoder):
            raise UnsupportedError(f"no architecture describes {type(model).__name__}")
        if isinstance(found := BoundModel(model, context).inspect(model), str):
            raise UnsupportedError(found)
    except UnsupportedError as reason:
        raise KgenError(f"generate would keep transformers' loop: {reason}") from None
    return found


def open_step(model: Snapshot, prompt: torch.Tensor) -> tuple[Callable[[], float], int]:
    """A clock of the steps just after this prompt, and the bytes that one must read."""
    paged = len(prompt) > 1 and PagedKernels(Context(JustInTime(), {})).snapshot(model)
    steps = _paged_steps(*paged, prompt) if isinstance(paged, tuple) else _steps(model, prompt)

    def clock() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with steps() as step:
            for index in range(-2, _TIMED_STEPS):  # the first two compile and capture
                if index == 0:
                    start.record()
                step()
            end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / _TIMED_STEPS

    return clock, step_bytes(model, *prompt.shape)


def _steps(model: Snapshot, prompt: torch.Tensor) -> Callable[[], Any]:
    (batch, length), axes = prompt.shape, model.decoder.position_axes
    outputs = model.module(prompt, logits_to_keep=1, use_cache=True)
    cache = next(outputs[name] for name in CACHE_NAMES if name in outputs)
    session = Session(model, batch, store.rounded(length + 2 * _TIMED_STEPS), key=None)
    positions = prompt.new_full((axes, batch, 1) if axes > 1 else (batch, 1), length)

    @contextmanager
    def steps() -> Iterator[Callable[[], object]]:
        caches.load(session, model, cache, None, positions)
        yield partial(session.step, model, prompt[:, -1], _TIMED_STEPS + 2, Counter())
        caches.unload(session, model, cache, length, keep=True)

    return steps


def _paged_steps(model: Snapshot, paged: PagedDecoder, prompt: torch.Tensor) -> Callable[[], Any]:
    memory, prompts = Memory(model, paged, None, pool_for(model, None)), [*prompt.cpu().numpy()]

    @contextmanager
    def steps() -> Iterator[Callable[[], object]]:
        scheduler = Scheduler(model, memory, prompts, _TIMED_STEPS + 2, Counter())
        scheduler.advance(prompt[:, -1], dict(enumerate(prompts)))
        if len(scheduler.running) < len(prompts):
            raise KgenError(f"the GPU has no room for a batch of {len(prompts)} such prompts")
        yield partial(scheduler.advance, prompt[:, -1], {})

    return steps


def step_bytes(model: Snapshot, batch: int, length: int) -> int:
    """The weights that a step needs, if its tokens choose experts at random, and the states."""
    moved: float = sum(weight.nbytes for weight in model.weights)
    embeddings = (each for each in model.backbone.children() if isinstance(each, nn.Embedding))
    moved -= sum(each.weight.nbytes for each in embeddings)  # of which it reads a few rows
    for layer, module in zip(model.decoder.layers, model.backbone.layers, strict=True):
        mixer, settings = layer.mixer, layer.mixer.settings(layer.mixer_of(module))
        moved -= layer.idle_bytes(module, batch)
        tokens = min(settings.window or length, length)
        moved += batch * tokens * mixer.cached_per_token * model.like.itemsize
        moved += batch * 2 * mixer.state_bytes  # which are read and written
    return int(moved)


def _generation(
    model: Any, prompt: torch.Tensor, tokens: int, rounds: int, options: dict[str, Any]
) -> Generation:
    call = partial(model.generate, prompt, max_new_tokens=tokens, **options)
    torch.cuda.reset_peak_memory_stats()
    first_us = wall_us(call)
    later_us = statistics.median(wall_us(call) for _ in range(rounds))
    return Generation(later_us / tokens, first_us, torch.cuda.max_memory_allocated())


def _prefill_us(model: Any) -> float:
    prompt = torch.randint(1, model.lm_head.out_features, (1, _PREFILL_TOKENS), device="cuda")
    call = partial(model.generate, prompt, max_new_tokens=1, **_GREEDY)
    return statistics.median(wall_us(call) for _ in range(9))


def wall_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6
