"""The drafter that a call of `generate` asks for, bound to its modules."""

import weakref
from typing import Any, TypeVar

from ...decoder import Decoder
from ...engine import Snapshot
from ...engine.paged.runner import PagedDecoder
from ...engine.speculation.assistant import Assistant
from ...engine.speculation.drafter import Drafter, Lookup
from ...engine.speculation.mtp import Fusion, MultiTokenPrediction
from ...errors import UnsupportedError
from ...kernels import request
from ..context import OTHER_DTYPE, Context
from ..generation.binding import BoundModel
from ..paged.changes import graph_key
from ..paged.kernels import PagedKernels

T = TypeVar("T")
MOST_DRAFTS = 15  # attention checks up to 16 tokens
_MTP_DRAFTS = 7
_RECURRENT_DRAFTS = 7  # each needs a copy of every recurrent state
_OTHER_WAYS = (
    "assistant_early_exit",
    "assistant_tokenizer",
    "assistant_ensemble_weight",
    "speculation_type",
)


class Drafters:
    """It keeps what it has bound for as long as those models live."""

    def __init__(self, context: Context) -> None:
        self._context, self._paged = context, PagedKernels(context, drafts=True)
        self._bound = weakref.WeakKeyDictionary[Any, tuple[BoundModel, PagedKernels]]()
        self._mtp_layers = weakref.WeakKeyDictionary[Any, Any]()  # by their targets

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._context,)

    def target(self, model: Snapshot) -> tuple[Snapshot, PagedDecoder]:
        if model.dtype != model.like.dtype:
            raise UnsupportedError(OTHER_DTYPE)
        if model.group is not None:
            raise UnsupportedError("no drafts are checked on several GPUs")
        model, paged = _required(self._paged.snapshot(model))
        wanted = sampling_of(model.decoder)
        found = self._context.kernels.require(wanted, dtype=model.dtype)
        return model._replace(kernels=model.kernels | {wanted: found}), paged

    def asked_for(self, config: Any, module: Any, model: Snapshot) -> Drafter:
        """In transformers' order of preference."""
        for name in _OTHER_WAYS:
            if getattr(config, name, None) is not None:
                raise UnsupportedError(f"it drafts with {name}")
        target = self.target(model)[0]
        if config.prompt_lookup_num_tokens is not None:
            counts = (config.prompt_lookup_num_tokens, config.max_matching_ngram_size or 2)
            if not all(type(each) is int and each > 0 for each in counts):
                raise UnsupportedError("the sizes of its prompt lookup are not positive integers")
            return Lookup(_most(counts[0], target), counts[1])
        if config.use_mtp:
            return self._mtp(module, target)
        try:
            return self._assistant(config.assistant_model, target)
        except (UnsupportedError, AttributeError) as reason:  # a part may be for another release
            raise UnsupportedError(f"its assistant cannot take the kernels: {reason}") from None

    def _assistant(self, assistant: Any, target: Snapshot) -> Drafter:
        model, paged = self._snapshot(assistant)
        if (model.decoder.head.n, model.like.device) != (target.decoder.head.n, target.like.device):
            raise UnsupportedError("its vocabulary or its device is not the model's")
        asked = assistant.generation_config.num_assistant_tokens or MOST_DRAFTS
        most, key = _most(max(int(asked), 1), target, model), graph_key(model)
        own = getattr(model.decoder, "drafter", None)  # which reads the target's state
        return own(model, target, key, most) if own else Assistant(model, paged, key, most)

    def _mtp(self, module: Any, target: Snapshot) -> Drafter:
        from . import mtp  # it needs the readers of checkpoints

        if module not in self._mtp_layers:
            self._mtp_layers[module] = mtp.load(module, target, self._context.table)
        layer = mtp.tied(self._mtp_layers[module], target)
        model, paged = self._snapshot(layer)
        binder = self._context.binder(layer.fusion)
        (fusion := Fusion()).bind(binder)
        found = _required(
            self._context.kernel_set(binder.binding.kernels, model.dtype).found(model.dtype)
        )
        weights = [*model.weights, *layer.fusion.parameters()]
        model = model._replace(kernels=model.kernels | found, weights=weights)
        return MultiTokenPrediction(model, paged, fusion, graph_key(model), _MTP_DRAFTS)

    def _snapshot(self, module: Any) -> tuple[Snapshot, PagedDecoder]:
        """Nothing is probed, since the output does not depend on it."""
        if not isinstance(self._context.part_of(module), Decoder):
            raise UnsupportedError(f"no architecture describes {type(module).__name__}")
        if module not in self._bound or isinstance(
            found := self._bound[module][0].inspect(module), str
        ):
            bound = BoundModel(module, self._context)
            self._bound[module] = bound, PagedKernels(self._context, drafts=True)
            found = bound.inspect(module)
        model = _required(found)
        if model.dtype != model.like.dtype or model.group is not None:
            raise UnsupportedError("it runs under autocast, or on several GPUs")
        return _required(self._bound[module][1].snapshot(model))


def sampling_of(decoder: Decoder) -> str:
    return request("sampling", vocab_size=decoder.head.n, drafts=True)


def _most(asked: int, *models: Snapshot) -> int:
    is_recurrent = any(mixer.state_bytes for model in models for mixer, *_ in model.mixers)
    return min(asked, _RECURRENT_DRAFTS if is_recurrent else MOST_DRAFTS)


def _required(found: T | str) -> T:
    if isinstance(found, str):
        raise UnsupportedError(found)
    return found
