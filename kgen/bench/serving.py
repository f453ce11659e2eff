"""The same requests through `generate`, `generate_batch` or vLLM, inside a worker."""

import importlib.util
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kgen import api
from kgen.bench.results import CONTINUOUS, TRANSFORMERS, VLLM, Served, ServingJob
from kgen.planner import building

_TEMPERATURE = 0.6
_TIMED_TOKENS = 64
_LONGEST = 8448  # of any request, with its output


class Request(NamedTuple):
    prompt: list[int]
    tokens: int  # to generate


Engine = Callable[[Sequence[Request], float], None]  # its second argument is the temperature


def serve(job: ServingJob) -> Iterator[Served]:
    engine = _vllm(job) if job.engine == VLLM else _transformers(job)
    vocabulary = building.build(job.document, "meta").get_input_embeddings().num_embeddings
    for workload in job.workloads:
        if workload in ("offline", "rollouts"):
            _warm_up(engine, requests(workload, vocabulary), compiles=job.engine != TRANSFORMERS)
        yield Served(job.engine, workload, _measure(engine, workload, vocabulary))


def requests(workload: str, vocabulary: int) -> list[Request]:
    """The lengths are always the same. The tokens never are, or a prefix cache would have them."""
    lengths, prompt = random.Random(0), partial(_prompt, vocabulary)
    if workload == "offline":
        draw = partial(lengths.randint, 100, 1024)
        return [Request(prompt(draw()), draw()) for _ in range(256)]
    prompts = [prompt(lengths.randint(200, 800)) for _ in range(16)]
    counts = (min(int(lengths.lognormvariate(5.8, 0.8)), 2048) for _ in range(128))
    return [Request(prompts[row // 8], count) for row, count in enumerate(counts)]


def _warm_up(engine: Engine, given: Sequence[Request], compiles: bool) -> None:
    """Only the whole workload comes to every size of batch, each of which may have its kernels."""
    engine(given if compiles else [each._replace(tokens=4) for each in given], _TEMPERATURE)


def _measure(engine: Engine, workload: str, vocabulary: int) -> float:
    """In the workload's unit. Of a single request, the first call compiles."""

    def milliseconds(length: int, tokens: int) -> float:
        rounds = ([Request(_prompt(vocabulary, length), tokens)] for _ in range(4))
        return 1e3 * min(_seconds(engine, each, 0.0) for each in rounds)

    if workload == "token":
        return (milliseconds(512, 1 + _TIMED_TOKENS) - milliseconds(512, 1)) / _TIMED_TOKENS
    if workload == "prompt":
        return milliseconds(8192, 1)
    timed = requests(workload, vocabulary)
    return sum(each.tokens for each in timed) / _seconds(engine, timed, _TEMPERATURE)


def _seconds(engine: Engine, timed: Sequence[Request], temperature: float) -> float:
    start = time.perf_counter()
    engine(timed, temperature)
    return time.perf_counter() - start


def _prompt(vocabulary: int, length: int) -> list[int]:
    return random.choices(range(1, min(vocabulary, 10_000)), k=length)


def _transformers(job: ServingJob) -> Engine:
    model = building.build(job.document, "cuda")
    if job.engine != TRANSFORMERS:
        api.patch(model, strict=True)
    return partial(through_manager if job.engine == CONTINUOUS else through_generate, model)


def through_generate(model: Any, given: Sequence[Request], temperature: float) -> None:
    """A row ends at its own length, as it would at an EOS."""
    width, longest = max(len(each.prompt) for each in given), max(each.tokens for each in given)
    ids = torch.tensor([[0] * (width - len(p)) + p for p, _ in given], device=model.device)
    ends = ids.new_tensor([width + each.tokens for each in given])
    stops = [lambda tokens, scores, **_: tokens.shape[1] >= ends] * (len(given) > 1)
    options = {"max_new_tokens": longest, "eos_token_id": None, **_sampling(temperature)}
    model.generate(ids, attention_mask=ids != 0, stopping_criteria=stops, **options).cpu()


def through_manager(model: Any, given: Sequence[Request], temperature: float) -> None:
    """That of `generate_batch`, which alone takes a length for each request."""
    config = type(model.generation_config)(eos_token_id=-1, **_sampling(temperature))
    with model.continuous_batching_context_manager(generation_config=config) as manager:
        for prompt, tokens in given:
            manager.add_request(prompt, max_new_tokens=tokens)
        for _ in given:
            if (result := manager.get_result(timeout=600)) is None or result.error:
                raise RuntimeError(f"a request failed: {result and result.error}")


def _sampling(temperature: float) -> dict[str, Any]:
    drawn = {"temperature": temperature, "top_k": 0} if temperature else {}
    return {"do_sample": bool(temperature), "pad_token_id": 0, **drawn}


def _vllm(job: ServingJob) -> Engine:
    vllm, model = importlib.import_module("vllm"), building.build(job.document, "meta")
    config, name, options = model.config.to_dict(), type(model).__name__, dict[str, Any]()
    if config["model_type"].startswith("qwen3_5"):
        options = {"language_model_only": True}
        options |= (
            {} if importlib.util.find_spec("flashinfer") else {"gdn_prefill_backend": "triton"}
        )
        if "text_config" not in config:  # it knows these only inside their multimodal wrappers
            kind, vision = config["model_type"], {"out_hidden_size": config["hidden_size"]}
            config = {"model_type": kind.removesuffix("_text"), "text_config": config}
            config["vision_config"] = vision
            name = name.replace("CausalLM", "ConditionalGeneration")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"architectures": [name]}))
        options |= {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 256}
        llm = vllm.LLM(folder, dtype=str(job.document.dtype), max_model_len=_LONGEST, **options)

    def engine(given: Sequence[Request], temperature: float) -> None:
        settings = partial(vllm.SamplingParams, ignore_eos=True, detokenize=False)
        each = [settings(temperature=temperature, max_tokens=tokens) for _, tokens in given]
        llm.generate([{"prompt_token_ids": prompt} for prompt, _ in given], each, use_tqdm=False)

    return engine
