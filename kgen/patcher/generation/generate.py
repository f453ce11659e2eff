"""A model's `generate`: transformers prepares the call, and the loop is its decoding method."""

import copy
import inspect
from functools import partial
from typing import Any

import torch

from .. import guard
from ..attending import CACHE_NAMES
from ..kernels import Found, Kernels
from ..report import Patch
from ..swap import Forward
from . import callbacks, loop, stock
from .binding import Binding
from .choice import Chooser
from .decoder import Decoder, Inspected, recognize
from .steps import Steps
from .store import Store

_MODES = ("greedy_search", "sample")
# A step either takes these into account, or transformers uses them only for the prompt.
_KNOWN_KEYWORDS = frozenset(
    (
        *CACHE_NAMES,
        *("attention_mask", "position_ids", "use_cache", "logits_to_keep", "inputs_embeds"),
        *(
            "token_type_ids",
            "mm_token_type_ids",
            "mm_encoder_outputs",
            "pixel_values",
            "image_sizes",
        ),
        *("image_grid_thw", "pixel_values_videos", "video_grid_thw", "second_per_grid_ts"),
    )
)


def generates(module: object) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("transformers.generation.utils", "GenerationMixin")
        for kind in type(module).__mro__
    )


def install(patch: Patch, name: str, model: Any, kernels: Kernels) -> None:
    """A model that the loop cannot serve at all still has its calls counted."""
    name = f"{name}.generate".removeprefix(".")
    if "generate" in vars(model):
        patch.left[name] = "it has been replaced already"
        return
    try:
        recognize(model)
    except guard.UnsupportedError as reason:
        patch.left[name] = str(reason)
        Forward(patch, model, partial(_original, str(reason)), "generate").install()
    else:
        generate = Generate(Binding(patch, name, model, kernels))
        Forward(patch, model, generate, "generate").install()
        Forward(patch, model, _mode_keywords, "_extract_generation_mode_kwargs").install()


def _original(reason: str, patch: Patch, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    patch.count_fallback(model, reason)
    return type(model).generate(model, *arguments, **keywords)


def _mode_keywords(patch: Patch, model: Any, /, method: Any, *others: Any) -> Any:
    """transformers gives a custom decoding method neither the streamer nor the tokenizer."""
    is_ours = isinstance(getattr(getattr(method, "func", None), "__self__", None), Generate)
    return type(model)._extract_generation_mode_kwargs(model, None if is_ours else method, *others)


class Generate:
    def __init__(self, binding: Binding) -> None:
        self._binding, self._sessions = binding, Store()

    def __call__(self, patch: Patch, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if reason := guard.context() or _unusual_mode(model, arguments, keywords):
            return _original(reason, patch, model, *arguments, **keywords)
        keywords["custom_generate"] = partial(self._decode, patch)
        return type(model).generate(model, *arguments, **keywords)

    def _decode(self, patch: Patch, model: Any, input_ids: torch.Tensor, /, **given: Any) -> Any:
        keywords = dict(given)
        processors, criteria = keywords.pop("logits_processor"), keywords.pop("stopping_criteria")
        config, streamer = keywords.pop("generation_config"), keywords.pop("streamer", None)
        served = self._serve(patch, model, input_ids, config, keywords)
        if isinstance(served, str):
            patch.count_fallback(model, served)
            return type(model)._sample(model, input_ids, **given)

        decoder, seen, sampling = served
        max_length = criteria.max_length or 2**30
        custom = callbacks.find_custom(processors, criteria, streamer)
        chooser = Chooser(patch, sampling, processors, config)
        with torch.cuda.device(input_ids.get_device()):
            steps = Steps(patch, decoder, self._sessions, seen, keywords, max_length, custom)
            sequences = loop.run(steps, chooser, input_ids, criteria, config, streamer)
        if not config.return_dict_in_generate:
            return sequences
        from transformers.generation.utils import GenerateDecoderOnlyOutput

        outputs: dict[str, Any] = {
            "scores": chooser.scores,
            "logits": chooser.logits,
            **steps.cache,
        }
        return GenerateDecoderOnlyOutput(sequences=sequences, **outputs)  # type: ignore[arg-type]

    def _serve(
        self, patch: Patch, model: Any, input_ids: torch.Tensor, config: Any, keywords: Any
    ) -> tuple[Decoder, Inspected, Found] | str:
        """What the loop needs, with its sampling kernel last. Or why it cannot serve this call."""
        found = _unusual_call(input_ids, config, keywords) or self._binding.inspect(patch, model)
        if isinstance(found, str):
            return found
        decoder, seen = found
        like = seen.norm_weight
        kernels = guard.tensors(like, input_ids) or decoder.kernels.found(like.dtype)
        return kernels if isinstance(kernels, str) else (decoder, seen, kernels["sampling"])


def _unusual_mode(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str | None:
    if torch.compiler.is_compiling():
        return "generate itself is being compiled"
    names = list(inspect.signature(type(model).generate).parameters)[1:-1]
    given = {**dict(zip(names, arguments, strict=False)), **keywords}
    if given.get("custom_generate") is not None or len(arguments) >= len(names):
        return "it has a custom_generate"
    # As transformers merges them, but without its checks, which take milliseconds.
    config = copy.copy(model.generation_config)
    sources = (config._get_default_generation_params(), vars(model.generation_config))
    for source in (*sources, getattr(given.get("generation_config"), "__dict__", {})):
        vars(config).update((name, value) for name, value in source.items() if value is not None)
    vars(config).update(given)
    mode = config.get_generation_mode(given.get("assistant_model")).value
    return None if mode in _MODES else f"it is a {mode.replace('_', ' ')}"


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
    cache: Any = next((keywords[name] for name in CACHE_NAMES if name in keywords), None)
    if reason := stock.cache_mismatch(cache if keywords.get("use_cache") else None):
        return reason
    has_positions = keywords.get("position_ids") is not None and len(input_ids) > 0
    return None if has_positions else "it has no positions"
