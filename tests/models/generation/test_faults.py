"""Running out of memory, and graphs that are freed at a bad moment."""

import copy
import itertools
import os
import subprocess
import sys

import pytest
import torch
from generating import (
    GREEDY,
    WINDOWS,
    assert_generates_alike,
    assert_same_cache,
    transformers,
    with_cache,
)

from kgen.patcher.engine import graphs, session
from kgen.patcher.hf.attention import cache as layers
from kgen.patcher.report import Patch
from kgen.patcher.state import padding

pytestmark = pytest.mark.usefixtures("kept_sessions")


def run_out(monkeypatch, owner, name, after, unless=lambda *arguments, **keywords: False):
    """All calls of this function fail but the first few."""
    function, calls = getattr(owner, name), itertools.count()

    def failing(*arguments, **keywords):
        if not unless(*arguments, **keywords) and next(calls) >= after:
            raise torch.OutOfMemoryError("injected")
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, failing)


def needs_no_memory(*arguments, in_place=False):
    return in_place


class Conversation:
    """A second turn, with a window that is full and padding in mid-row."""

    def __init__(self, plain):
        self.plain, self.cache = plain, transformers.DynamicCache(config=plain.config)
        ids = torch.tensor([[5, 9, 12, 7, 6, 0, 3]], device=plain.device)
        with torch.no_grad():
            plain(ids[:, :4], **with_cache(self.cache))
        self._before, self._prompt = copy.deepcopy(self.cache), {"input_ids": ids}
        self._prompt["attention_mask"] = ids != 0

    def answer(self, model, cache, tokens=3):
        options = self._prompt | GREEDY | {"max_new_tokens": tokens}
        return model.generate(**options, **with_cache(cache))

    def assert_cache_has(self, length):
        expected = copy.deepcopy(self._before)
        if length > 4:
            self.answer(self.plain, expected, tokens=length - 6)
        assert_same_cache(self.cache, expected)


@pytest.mark.parametrize(
    ("owner", "name", "after", "length"),
    [
        (Patch, "count_call", 5, 4),
        (Patch, "count_call", 12, 4),
        (layers, "take", 1, 7),
        (padding.Padding, "to_front", 3, 7),
        (session.Session, "_forward", 1, 8),
    ],
    ids=["prefill, first layer", "prefill, last layer", "between layers", "in a layer", "a step"],
)
def test_a_passed_in_cache_is_whole_after_memory_ran_out(
    owner, name, after, length, pair, monkeypatch
):
    """And none is left to put it together again."""
    model, _, plain = pair("gemma3_text", **WINDOWS)
    talk = Conversation(plain)
    with monkeypatch.context() as faults, pytest.raises(torch.OutOfMemoryError):
        run_out(faults, owner, name, after)
        run_out(faults, layers, "give_back", 0, unless=needs_no_memory)
        talk.answer(model, talk.cache)
    assert_generates_alike(model, plain, input_ids=torch.ones(1, 2, device=model.device).long())
    talk.assert_cache_has(length)


def test_a_call_needs_no_memory_to_return_its_cache(pair, monkeypatch):
    model, _, plain = pair("gemma3_text", **WINDOWS)
    talk = Conversation(plain)
    run_out(monkeypatch, layers, "give_back", 1, unless=needs_no_memory)
    talk.answer(model, talk.cache)
    model.generate(torch.ones(1, 2, device=model.device).long(), **GREEDY)  # in other memory
    talk.assert_cache_has(9)


def test_a_graph_that_is_dropped_during_a_capture_outlives_it(monkeypatch):
    events, is_capturing = [], False

    class Graph:
        def __del__(self):
            events.append("destroyed")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    graphs.destroy_unused()
    first, second, third = (graphs.Capture() for _ in range(3))
    with graphs.CAPTURE_LOCK:  # ours, perhaps on another thread
        del first
    is_capturing = True  # someone else's
    del second
    is_capturing = False
    assert events == []
    del third
    assert events == ["destroyed"] * 3


def run_on_gpu(program, folder):
    """In a process of its own, since a failure may leave CUDA unusable."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", PRELUDE + program]
    subprocess.run(command, check=True, cwd=folder, env=environment, timeout=150)


@pytest.fixture
def saved_model(tiny_model, tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    return tmp_path


PRELUDE = """
import contextlib, gc, weakref, torch, transformers, kgen
from generating import GREEDY, assert_generates_alike, with_cache
from kgen.patcher import decoder
from kgen.patcher.engine import graphs, store
from kgen.patcher.hf.generation import binding

def load(patched=True):
    model = transformers.AutoModelForCausalLM.from_pretrained("model").cuda()
    if patched:
        kgen.patch(model, strict=True)
    return model

store._KEPT_SHARE = 100
plain, ids = load(patched=False), torch.tensor([[7, 11, 3, 8, 4]], device="cuda")
captured, end_capture = [], torch.cuda.CUDAGraph.capture_end

def record(graph):
    captured.append(weakref.ref(graph))
    end_capture(graph)

def live_graphs():
    return sum(graph() is not None for graph in captured)

torch.cuda.CUDAGraph.capture_end = record
"""
COLLECTED = """
def leave_garbage():
    old = load()
    old.generate(ids, **GREEDY)
    old.cycle = [old]
    return weakref.ref(old.lm_head.weight)

def logits_and_collect(*arguments):
    if torch.cuda.is_current_stream_capturing():
        gc.collect()
    return logits(*arguments)

model, logits = load(), decoder.Decoder.forward
gc.disable()
weight = leave_garbage()
assert weight() is not None and live_graphs() == 2  # the pool's and the step's
decoder.Decoder.forward = logits_and_collect
assert_generates_alike(model, plain, input_ids=ids)
decoder.Decoder.forward = logits
assert weight() is None and len(captured) == 4 and live_graphs() == 2

weight, x, theirs = leave_garbage(), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(theirs):
    gc.collect()
    doubled = x * 2
theirs.replay()
assert weight() is None and doubled.tolist() == [2] * 4
assert_generates_alike(model, plain, input_ids=ids)
assert torch.rand(4, device="cuda").isfinite().all()
"""


@pytest.mark.gpu
def test_collecting_an_old_model_during_a_capture_is_harmless(saved_model):
    run_on_gpu(COLLECTED, saved_model)


OUT_OF_MEMORY = """
from kgen.patcher.hf.attention import cache as layers
from kgen.patcher.hf.generation import caches

model, total = load(), torch.cuda.get_device_properties(0).total_memory
store._KEPT_SHARE, rows, length = 0, 16, 4096  # 16 MiB of keys in each layer
ids = torch.randint(1, 96, (rows, length + 1), device="cuda")
past = torch.randn(2, 2, rows, 2, length, 32, device="cuda")

def new_cache():
    cache = transformers.DynamicCache(config=model.config)
    for index, (keys, values) in enumerate(past):
        cache.update(keys, values, index)
    return cache

def answer(cache):
    model.generate(ids, attention_mask=torch.ones_like(ids), **GREEDY, **with_cache(cache))

def starved(function):
    def run(first, *others, **keywords):
        if not hoard:
            hoard.append(dict(vars(first)))  # so that a layer's old keys make no room
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    hoard.append(torch.empty(2**21, dtype=torch.uint8, device="cuda"))
        return function(first, *others, **keywords)
    return run

answer(whole := new_cache())
for owner, name, tokens in ((layers, "take", length + 1), (caches, "unload", length + 4)):
    function, cache, hoard, has_failed = getattr(owner, name), new_cache(), [], False
    errors = torch.cuda.memory_stats()["num_ooms"]
    setattr(owner, name, starved(function))
    try:
        answer(cache)
    except torch.OutOfMemoryError:
        has_failed = True
    setattr(owner, name, function)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] >= errors + 2, name  # the hoard's, and ours
    assert has_failed == (name == "take"), name
    answer(new_cache())
    for got, expected in zip(cache.layers, whole.layers, strict=True):
        torch.testing.assert_close(got.keys, expected.keys[:, :, :tokens], rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(got.values, expected.values[:, :, :tokens], rtol=1e-3, atol=1e-3)
"""


@pytest.mark.gpu
def test_a_passed_in_cache_is_whole_on_a_full_gpu(saved_model):
    run_on_gpu(OUT_OF_MEMORY, saved_model)


COLLECTIVES = """
import torch.distributed as dist

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
# One GPU has no shards, so the step is given a group and a collective here.
snapshot, logits = binding.Snapshot, decoder.Decoder.forward
binding.Snapshot = lambda *fields: snapshot(*fields[:-1], group=dist.group.WORLD)

def reduced_logits(*arguments):
    dist.all_reduce(result := logits(*arguments))
    return result

def interrupt(input_ids, scores):
    if input_ids.shape[1] == 8:
        raise InterruptedError
    return scores

decoder.Decoder.forward, model, reserved = reduced_logits, load(), []
for _ in range(4):
    assert_generates_alike(model, plain, input_ids=ids)
    reserved.append(torch.cuda.memory_reserved())
    assert live_graphs() == 1  # the pool's own, which has no collective
assert len(captured) == 5 and reserved[-1] == reserved[-2]
try:
    model.generate(ids, **GREEDY, logits_processor=[interrupt])
except InterruptedError:  # its traceback refers to the session
    assert len(captured) == 6 and live_graphs() == 1
    dist.destroy_process_group()
assert not dist.is_initialized()
"""


@pytest.mark.gpu
def test_no_graph_with_a_collective_outlives_its_call(saved_model):
    run_on_gpu(COLLECTIVES, saved_model)
