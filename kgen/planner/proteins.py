"""The pair stacks of protein models, with the sizes of their published checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError, within
from kgen.planner.config import Document
from kgen.workspace.starter import Entry


class Stack(NamedTuple):
    dim: int
    trimul_hidden: int
    heads: int
    head_dim: int


@dataclass(frozen=True)
class Model:
    dtype: DType  # that its own command computes in: autocast's, unless it is float32
    stacks: Mapping[str, Stack]  # by where they are used
    transitions: Mapping[str, tuple[int, int]]  # dim and hidden_dim
    is_alphafold2: bool = False  # it has biases, and ReLU
    # What differs between its two attentions. Some transpose x themselves for the ending node.
    ending: tuple[str, list[Any]] | None = ("node", ["starting", "ending"])


_TRUNK = Stack(128, 128, 4, 32)
_TRANSITIONS = {"trunk": (128, 512), "diffusion's conditioning": (128, 256), "MSA": (64, 256)}
MODELS = {
    "boltz1": Model(DType.FLOAT32, {"trunk": _TRUNK}, _TRANSITIONS),
    "boltz2": Model(
        DType.BFLOAT16,
        {"trunk": _TRUNK, "templates": _TRUNK._replace(dim=64, trimul_hidden=64)},
        _TRANSITIONS,
    ),
    "esmfold": Model(DType.FLOAT32, {"trunk": _TRUNK}, {"trunk": (128, 512)}, is_alphafold2=True),
    "openfold": Model(
        DType.FLOAT32,
        {"trunk": _TRUNK, "templates": Stack(64, 64, 4, 16)},
        {"trunk": (128, 512), "templates": (64, 128), "MSA": (256, 1024), "extra MSA": (64, 256)},
        is_alphafold2=True,
    ),
    "openfold3": Model(
        DType.FLOAT32,
        {"trunk": _TRUNK, "templates": Stack(64, 64, 4, 16)},
        {**_TRANSITIONS, "templates": (64, 128)},
        ending=("transpose_bias", [False, True]),
    ),
    "protenix": Model(
        DType.BFLOAT16,
        {"trunk": _TRUNK, "templates": _TRUNK._replace(dim=64)},
        {**_TRANSITIONS, "templates": (64, 128)},
        ending=None,
    ),
    "protenix_v2": Model(
        DType.BFLOAT16,
        {"trunk": Stack(256, 256, 8, 32), "templates": Stack(64, 64, 2, 32)},
        {
            "trunk": (256, 1024),
            "diffusion's conditioning": (256, 512),
            "MSA": (128, 512),
            "templates": (64, 128),
        },
        ending=None,
    ),
}
_ALIASES = {"boltz": "boltz2", "boltz_1": "boltz1", "boltz_2": "boltz2", "openfold_3": "openfold3"}


@dataclass(frozen=True)
class _EsmFoldTrunk:
    pairwise_state_dim: int = fields.integer("", 2, 256, 128)
    pairwise_head_width: int = fields.integer("", 2, 128, 32)


def named(name: str, dtype: str | None) -> Model | None:
    normal = fields.normalize(name)
    model = MODELS.get(_ALIASES.get(normal, normal))
    with within("--dtype"):
        return replace(model, dtype=DType.parse(dtype)) if model and dtype else model


def configured(document: Document) -> Model | None:
    """ESMFold, the one such model that has a config.json."""
    if document.model_type != "esm" or not document.keys.get("is_folding_model"):
        return None
    with within(f"{document.source}: esmfold_config"):
        folding = fields.normalize_keys(document.keys.get("esmfold_config") or {})
        given = fields.normalize_keys(folding.get("trunk") or {})
        known = {key: given[key] for key in fields.fields_of(_EsmFoldTrunk) if key in given}
        trunk = fields.parse(_EsmFoldTrunk, known)
    dim, head_dim = trunk.pairwise_state_dim, trunk.pairwise_head_width
    stack = Stack(dim, dim, dim // head_dim, head_dim)
    return Model(document.dtype, {"trunk": stack}, {"trunk": (dim, 4 * dim)}, is_alphafold2=True)


def entries(model: Model, trains: bool = False) -> list[Entry]:
    if trains and model.dtype == DType.FLOAT16:
        raise KgenError("--training: a pair stack trains in bfloat16 or float32; give --dtype")
    inference = _inference_entries(model)
    trained = [
        Entry(f"{each.comment}, in training", {**each.keys, "backward": True}) for each in inference
    ]
    return inference + trained * trains


def _inference_entries(model: Model) -> list[Entry]:
    """Under autocast, a module's input may be in either dtype."""
    is_exact = model.dtype == DType.FLOAT32
    shared: dict[str, Any] = {
        "dtype": model.dtype if is_exact else [DType.FLOAT32, model.dtype],
        "compute_dtype": model.dtype,
        **({"bias": True} if model.is_alphafold2 else {}),
    }
    found = []
    for use, stack in model.stacks.items():
        update = {"family": "trimul", "dim": stack.dim, "hidden_dim": stack.trimul_hidden}
        update |= {"gate": "output", "direction": ["outgoing", "incoming"]}
        attention: dict[str, Any] = {"family": "triangle_attention", "dim": stack.dim}
        attention |= {"heads": stack.heads, "head_dim": stack.head_dim}
        attention |= [model.ending] if model.ending else []
        found.append(Entry(f"Triangle multiplication: {use}", update | shared))
        found.append(Entry(f"Triangle attention: {use}", attention | shared))
    for use, (dim, hidden_dim) in model.transitions.items():
        transition = {"family": "transition", "dim": dim, "hidden_dim": hidden_dim}
        transition["activation"] = "relu" if model.is_alphafold2 else "swiglu"
        found.append(Entry(f"Transition: {use}", transition | shared))
    return found
