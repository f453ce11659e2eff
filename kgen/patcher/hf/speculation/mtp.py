"""A checkpoint's layer for multi-token prediction, as a language model of that one layer."""

import copy
import re
from typing import Any, NamedTuple

import torch
from torch import nn

from ...engine import Snapshot
from ...parts import Table
from ...rope import name_in
from .. import building
from ..checkpoints import files, loading, quant_methods
from ..checkpoints.errors import CheckpointError, within
from ..checkpoints.repository import CONFIG, Repository

MODEL_TYPES = ("qwen3_5", "qwen3_next", "deepseek_v3", "glm4_moe")  # or the starts of their names
# The start of a tensor's name, and ours. DeepSeek's come after the last layer's.
_QWEN = {
    "mtp.layers.0.": "model.layers.0.",
    "mtp.norm.": "model.norm.",
    "mtp.fc.": "fusion.eh_proj.",
    "mtp.pre_fc_norm_embedding.": "fusion.enorm.",
    "mtp.pre_fc_norm_hidden.": "fusion.hnorm.",
}
_DEEPSEEK = {
    "shared_head.norm.": "model.norm.",
    **{f"{name}.": f"fusion.{name}." for name in ("eh_proj", "enorm", "hnorm")},
    "": "model.layers.0.",
}
_SHARED = re.compile(r"\.(embed_tokens|shared_head\.head)\.")


class _Renamed(NamedTuple):
    stored: files.Stored

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.stored.read()


def build(backbone: Any, dtype: torch.dtype, device: str) -> Any:
    """With random weights, and a vocabulary of one token until it is `tied`."""
    config = copy.deepcopy(backbone.config)
    own: dict[str, Any] = {"vocab_size": 1, "tie_word_embeddings": False, "architectures": None}
    own |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    for name, value in {
        "layer_types": ["full_attention"],
        "mlp_layer_types": ["sparse"],
        "first_k_dense_replace": 0,
        "mlp_only_layers": [],
    }.items():
        own |= {} if getattr(config, name, None) is None else {name: value}
    vars(config).update(own, num_hidden_layers=1)
    layer = building.from_config(config, dtype, device)
    layer.fusion = _fusion(layer)
    return layer


def load(module: Any, target: Snapshot, parts: Table) -> Any:
    """From where the model was loaded, as transformers does it."""
    if not (source := module.config.name_or_path):
        raise CheckpointError("use_mtp=True needs a model that was loaded from a checkpoint")
    with within(source):
        repository = Repository(source, getattr(module, "_revision", None)).base()
        table = repository.table(CONFIG) or {}
        stored = files.tensors(repository, table.get("transformers_weights"))
        tensors = _renamed(stored, len(target.decoder.layers))
        if not (tensors and target.backbone.config.model_type.startswith(MODEL_TYPES)):
            raise CheckpointError("has no layer for multi-token prediction that kgen reads")
        bare = build(target.backbone, target.dtype, "meta")
        fusion = bare._modules.pop("fusion").to_empty(device=target.like.device)
        for name, weight in fusion.named_parameters("fusion"):
            found = tensors.pop(name, None)
            if not found or found.shape != weight.shape or found.dtype.startswith("F8"):
                raise CheckpointError(f"its MTP layer has no plain {name} of {[*weight.shape]}")
            weight.copy_(found.read())
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            norm: Any = tensors.get("model.norm.weight", found)  # any row of the right width
            tensors[name] = norm._replace(name=name, shape=(1, *norm.shape), handle=_Row(norm))
        quant_config = quant_methods.of_config(table, repository.table)
        layer, filling = loading.unpacked_part(bare, tensors, quant_config, parts)
        filling.run(layer, target.like.device)
    for parameter in layer.parameters():  # so that none is a view of a file
        parameter.data = parameter.data.to(target.like.device, copy=True)
    layer.fusion = fusion
    return layer.requires_grad_(False).eval()


def tied(layer: Any, target: Snapshot) -> Any:
    """With the embeddings and the head that the target has now, and where those are."""
    backbone = layer.model
    for own in (backbone.layers, backbone.norm, layer.fusion):
        if (like := next(own.parameters())).device != target.like.device:
            own.to(target.like.device)
        elif like.dtype != target.dtype:
            own.to(target.dtype)
    backbone.embed_tokens, layer.lm_head = target.embedding, target.module.lm_head
    setattr(backbone, name_in(backbone), target.rotary)
    return layer


class _Row(_Renamed):
    def get_tensor(self, name: str) -> torch.Tensor:
        return self.stored.read()[None]


def _fusion(layer: Any) -> nn.Module:
    norm, fusion = layer.model.norm, nn.Module()
    fusion.enorm, fusion.hnorm, width = copy.deepcopy(norm), copy.deepcopy(norm), len(norm.weight)
    fusion.eh_proj = nn.Linear(2 * width, width, False, norm.weight.device, norm.weight.dtype)
    return fusion


def _renamed(stored: dict[str, files.Stored], layers: int) -> dict[str, files.Stored]:
    starts = _QWEN | {f"model.layers.{layers}.{old}": new for old, new in _DEEPSEEK.items()}
    found = {}
    for name, tensor in stored.items():
        if (old := next(filter(name.startswith, starts), None)) and not _SHARED.search(name):
            new = starts[old] + name.removeprefix(old)
            found[new] = tensor._replace(name=new, handle=_Renamed(tensor))
    return found
