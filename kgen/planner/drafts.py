"""The further kernels and architectures of speculative decoding."""

import json
from collections.abc import Iterator
from typing import Any

from kgen.patcher.decoder import Decoder
from kgen.patcher.engine.paged.runner import PagedDecoder
from kgen.patcher.engine.speculation.mtp import Fusion
from kgen.patcher.errors import UnsupportedError
from kgen.patcher.hf.context import Context
from kgen.patcher.hf.speculation import mtp
from kgen.patcher.hf.speculation.drafters import sampling_of
from kgen.patcher.kernels import Entry
from kgen.planner import building, random_weights
from kgen.planner.config import Document

_MTP_KEYS = ("mtp_num_hidden_layers", "num_mtp_layers", "num_nextn_predict_layers")


def mtp_layer(model: Any, decoder: Decoder, document: Document, device: str) -> Any:
    """With random weights, or None if the config tells of no such layer."""
    backbone = model.get_submodule(decoder.backbone)
    config = backbone.config
    is_qwen = config.model_type.startswith(("qwen3_5", "qwen3_next"))  # which need not tell
    if not (is_qwen or any(getattr(config, key, 0) for key in _MTP_KEYS)):
        return None
    if not config.model_type.startswith(mtp.MODEL_TYPES):
        return None
    layer = mtp.build(backbone, model.dtype, device)
    if document.quant_config:
        random_weights.pack(layer.model, document.quant_config.scheme_of, layer.device)
    return layer


def entries(
    context: Context, model: Any, document: Document, assistant: Document | None
) -> tuple[list[tuple[str, Entry]], list[Any]]:
    """Each with its use, and the models that draft."""
    decoder = context.binder(model).bind(Decoder)
    uses = PagedDecoder(decoder).draft_kernels | {sampling_of(decoder): "the acceptance of drafts"}
    found, drafters = [*_keyed(uses, document, "")], []
    if (layer := mtp_layer(model, decoder, document, "meta")) is not None:
        layer.lm_head, binder = model.lm_head, context.binder(layer.fusion)
        Fusion().bind(binder)
        found += _keyed(binder.binding.kernels | _all_of(context, layer), document, "MTP: ")
    if assistant is not None:
        drafters.append(building.build(assistant, "meta"))
        if assistant.quant_config:
            scheme_of = assistant.quant_config.scheme_of
            random_weights.pack(drafters[0], scheme_of, drafters[0].device)
        if drafters[0].lm_head.out_features != decoder.head.n:
            raise UnsupportedError(f"{assistant.source} has another vocabulary")
        found += _keyed(_all_of(context, drafters[0]), assistant, "Assistant: ")
    return found, drafters


def _all_of(context: Context, model: Any) -> dict[str, str]:
    binder = context.binder(model)
    paged, binding = PagedDecoder(binder.bind(Decoder)), binder.binding
    return binding.kernels | binding.loop_kernels | paged.kernels | paged.draft_kernels


def _keyed(uses: dict[str, str], document: Document, remark: str) -> Iterator[tuple[str, Entry]]:
    for wanted, use in uses.items():
        yield remark + use, json.loads(wanted) | {"dtype": str(document.dtype)}
