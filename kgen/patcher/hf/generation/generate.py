"""A model's `generate`: transformers prepares the call, and the loop is its decoding method."""

import copy
import inspect
from functools import partial
from typing import Any

import torch

from ...decoder import Decoder
from ...engine.store import Store
from ...report import Patch
from .. import guard
from ..guard import CACHE_NAMES
from ..swap import Forward
from ..walk import Walk
from . import caches, callbacks, loop
from .binding import Rebinder
from .sampler import Sampler
from .steps import Steps

_MODES = ("greedy search", "sample")
# A step either takes these into account, or transformers uses them only for the prompt.
_KNOWN_KEYWORDS = {
    *(*CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep"),
    *("inputs_embeds", "token_type_ids", "mm_token_type_ids", "mm_encoder_outputs"),
    *("pixel_values", "image_sizes", "image_grid_thw"),
    *("pixel_values_videos", "video_grid_thw", "second_per_grid_ts"),
    *("image_position_ids", "video_position_ids", "input_features", "input_features_mask"),
}


def swap_all(walk: Walk) -> None:
    """A model that the loop cannot serve at all still has its calls counted."""
    patch, mixin = walk.patch, ("transformers.generation.utils", "GenerationMixin")
    for model, path in walk.names.items():
        if mixin not in [(kind.__module__, kind.__name__) for kind in type(model).__mro__]:
            continue
        name = f"{path}.generate".removeprefix(".")
        if "generate" in vars(model):
            patch.left[name] = "it has been replaced already"
        elif isinstance(walk.context.part_of(model), Decoder):
            (walk.context.generate or Generate)(walk, name, model)
        else:
            patch.left[name] = reason = f"no architecture describes {type(model).__name__}"
            Forward(patch, model, partial(_original, reason), "generate").install()


def _original(reason: str, patch: Patch, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    patch.count_fallback(model, reason)
    return type(model).generate(model, *arguments, **keywords)


def _mode_keywords(patch: Patch, model: Any, /, method: Any, *others: Any) -> Any:
    """transformers gives a custom decoding method neither the streamer nor the tokenizer."""
    is_ours = isinstance(getattr(getattr(method, "func", None), "__self__", None), Generate)
    return type(model)._extract_generation_mode_kwargs(model, None if is_ours else method, *others)


class Generate:
    def __init__(self, walk: Walk, name: str, model: Any) -> None:
        """It takes the place of the model's."""
        self._rebinder = Rebinder(walk.patch, name, model, walk.context)
        self._sessions = Store(walk.training)
        Forward(walk.patch, model, self, "generate").install()
        Forward(walk.patch, model, _mode_keywords, "_extract_generation_mode_kwargs").install()

    def __call__(self, patch: Patch, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        config = guard.context() or _settings_of(model, arguments, keywords)
        own = config if isinstance(config, str) else self._keywords(patch, model, config, keywords)
        if isinstance(own, str):
            return _original(own, patch, model, *arguments, **keywords)
        return type(model).generate(model, *arguments, **own)

    def _keywords(self, patch: Patch, model: Any, config: Any, given: dict[str, Any]) -> Any:
        """Those that have transformers call the loop, or why that cannot serve this mode."""
        if (mode := mode_of(config)) not in _MODES:
            return f"its mode is {mode}"
        return given | {"custom_generate": partial(self._decode, patch, self._loop, None)}

    def _decode(
        self, patch: Patch, run: Any, known: Any, model: Any, input_ids: Any, /, **given: Any
    ) -> Any:
        """`known` is any snapshot from before transformers prepared the call."""
        keywords = dict(given)
        processors, criteria = keywords.pop("logits_processor"), keywords.pop("stopping_criteria")
        config, streamer = keywords.pop("generation_config"), keywords.pop("streamer", None)
        known = known if streamer is None else None  # which has run since, on the prompt
        snapshot: Any = _unusual_call(input_ids, config, keywords) or known
        snapshot = snapshot or self._rebinder.inspect(patch, model)
        if reason := _fallback_reason(snapshot, input_ids, keywords):
            patch.count_fallback(model, reason)
            return type(model)._sample(model, input_ids, **given)

        bound: Any = self._rebinder.bound
        custom, longest = callbacks.find_custom(processors, criteria, streamer), criteria.max_length
        sampler = Sampler(patch, snapshot.kernels[snapshot.decoder.sampling], processors, config)
        models = (model, snapshot, lambda: guard.context() or bound.inspect(model))
        with torch.cuda.device(input_ids.get_device()):
            steps = Steps(patch, *models, self._sessions, keywords, longest or 2**30, custom)
            sequences = run(steps, sampler, input_ids, criteria, config, streamer)
        if not config.return_dict_in_generate:
            return sequences
        from transformers.generation.utils import GenerateDecoderOnlyOutput

        outputs: Any = {"scores": sampler.scores, "logits": sampler.logits, **steps.cache}
        return GenerateDecoderOnlyOutput(sequences=sequences, **outputs)

    def _loop(self, steps: Steps, sampler: Sampler, *call: Any) -> Any:
        """A subclass may have other steps for this call."""
        return loop.run(steps, sampler, *call)


def _fallback_reason(found: Any, input_ids: torch.Tensor, keywords: dict[str, Any]) -> str | None:
    if isinstance(found, str):
        return found
    cache = next((keywords[name] for name in CACHE_NAMES if name in keywords), None)
    return caches.foreign_code(found, cache) or guard.tensors(found.like, input_ids)


def _settings_of(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A generation config that also has the call's arguments, or why the loop cannot serve it."""
    if torch.compiler.is_compiling():
        return "generate itself is being compiled"
    names = list(inspect.signature(type(model).generate).parameters)[1:-1]
    given = {"assistant_model": None, **dict(zip(names, arguments, strict=False)), **keywords}
    if given.get("custom_generate") is not None or len(arguments) >= len(names):
        return "it has a custom_generate"
    # As transformers merges them, but without its checks, which take milliseconds.
    config = copy.copy(model.generation_config)
    sources = (config._get_default_generation_params(), vars(model.generation_config))
    for source in (*sources, getattr(given.get("generation_config"), "__dict__", {})):
        vars(config).update((name, value) for name, value in source.items() if value is not None)
    vars(config).update(given)
    return config


def mode_of(config: Any) -> str:
    return str(config.get_generation_mode(config.assistant_model).value).replace("_", " ")


def _unusual_call(input_ids: torch.Tensor, config: Any, keywords: dict[str, Any]) -> str | None:
    """It takes out of `keywords` what is not meant for the model."""
    keywords.pop("tokenizer", None)
    if keywords.pop("synced_gpus", False) or config.is_assistant:
        return "it must keep in step with other GPUs or another model"
    if config.output_attentions or config.output_hidden_states:
        return "it returns attentions or hidden states"
    given = (name for name, value in keywords.items() if value is not None and value is not False)
    if unknown := set(given) - _KNOWN_KEYWORDS:
        return f"it passes {', '.join(sorted(unknown))} to the model"
    if not keywords.get("use_cache"):
        return "it does not use a DynamicCache"
    has_positions = keywords.get("position_ids") is not None and len(input_ids) > 0
    return None if has_positions else "it has no positions"
