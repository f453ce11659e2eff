"""Reads a model's config.json, from disk or from the Hugging Face hub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen.kit import fields, files
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError, describe_causes, quote, within
from kgen.models import experts
from kgen.patcher.architectures import ARCHITECTURES, MULTIMODAL, Architecture
from kgen.patcher.checkpoints import quant_methods
from kgen.patcher.checkpoints.errors import CheckpointError
from kgen.patcher.checkpoints.repository import (
    ADAPTER_CONFIG,
    CONFIG,
    Repository,
    dtype_of_weights,
    is_hub_id,
)
from kgen.patcher.checkpoints.scheme import Scheme
from kgen.patcher.plan import ACTIVATIONS

_MAX_BYTES = 64 * 2**20  # a quantizer may list every expert
_LARGEST = 2**24


@dataclass(frozen=True, kw_only=True)
class Config:
    """The keys of config.json that decide which kernels run."""

    vocab_size: int = fields.integer("", 1, _LARGEST)
    hidden_size: int = fields.integer("", 1, _LARGEST)
    intermediate_size: int = fields.integer("", 1, _LARGEST)
    num_attention_heads: int = fields.integer("", 1, _LARGEST)
    num_key_value_heads: int = fields.integer(
        "", 1, _LARGEST, fields.same_as("num_attention_heads")
    )
    head_dim: int = fields.integer(
        "", 1, _LARGEST, fields.Derived("", lambda v: v["hidden_size"] // v["num_attention_heads"])
    )
    rms_norm_eps: float = fields.real("", 0, 1)
    attention_bias: bool = fields.flag("")
    mlp_bias: bool = fields.flag("")
    dtype: DType = fields.dtype("", DType.FLOAT32)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those that only some architectures have."""

    partial_rotary_factor: float = fields.real("", 0, 1, 1.0)
    residual_multiplier: float = fields.real("", -(2**16), 2**16, 1.0)
    qkv_bias: bool = fields.flag("", True)
    num_hidden_layers: int = fields.integer("", 1, 2**16, 1)


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    config: Config
    gated_by_silu: bool
    activation: str | None = "silu"  # as the GEMM names it, if it has it
    options: Options = Options()
    sparse_mlps: tuple[experts.Mlp, ...] = ()  # of each kind of layer, in a mixture of experts
    scheme: Scheme | None = None  # if it is quantized
    prefix: str = "model"  # the path of the module that holds its layers

    @property
    def mlps(self) -> tuple[experts.Mlp, ...]:
        return self.sparse_mlps or (experts.Mlp(self.config.intermediate_size),)

    @property
    def rotary_dim(self) -> int:
        """transformers rounds it up to whole pairs."""
        return -(-int(self.config.head_dim * self.options.partial_rotary_factor) // 2) * 2

    @property
    def qkv_bias(self) -> bool:
        return self.config.attention_bias or (self.architecture.qkv_bias and self.options.qkv_bias)


@dataclass(frozen=True)
class Document:
    """A config.json."""

    source: str
    raw: Mapping[str, Any]
    keys: Mapping[str, Any]  # in their normal spelling
    text_keys: Mapping[str, Any]  # of its language model, which may be the whole
    model_type: str
    text_type: str
    dtype: DType
    scheme: Scheme | None = None  # if it is quantized
    has_adapter: bool = False

    @property
    def is_described(self) -> bool:
        return self.text_type in ARCHITECTURES


def load(source: str, dtype: str | None = None, revision: str | None = None) -> Model:
    return describe(read(source, dtype, revision))


def read(source: str, dtype: str | None = None, revision: str | None = None) -> Document:
    with within("--dtype"):
        override = {} if dtype is None else {"dtype": DType.parse(dtype)}
    given = _repository(source, revision)
    with _reading(source):
        repository = given.base() if given else None
        has_adapter = bool(given and given.find(ADAPTER_CONFIG))
    path = repository.folder / CONFIG if repository else Path(source).expanduser()
    text = files.read_settings(path, _MAX_BYTES)
    with _reading(source):
        raw: Any = files.parse_json(text)
        keys = fields.normalize_keys(raw)
        if not keys.get("model_type"):
            raise KgenError(f"has no model_type, which a transformers {CONFIG} needs")
        model_type = _model_type(keys)
        text_type, text_keys = _language_model(model_type, keys)
        scheme = quant_methods.of_config(keys, repository.table if repository else lambda _: None)
        # transformers loads the whole model in the top level's dtype, if that names one.
        named = override.get("dtype") or _dtype(keys)
        stored = repository.dtypes() if repository and (scheme or not named) else {}
        with within("dtype"):
            found = DType.parse(named or dtype_of_weights(stored) or _dtype(text_keys) or "float32")
        if scheme and found == DType.FLOAT32:
            raise KgenError("is quantized, which needs --dtype float16 or bfloat16")
    if scheme and stored:
        scheme = scheme.with_tensors(stored)
    return Document(source, raw, keys, text_keys, model_type, text_type, found, scheme, has_adapter)


def describe(document: Document) -> Model:
    if not document.is_described:
        named = document.keys.get("architectures") or document.model_type
        raise KgenError(
            f"{document.source}: unknown architecture {quote(named)} (model_type "
            f"{quote(document.text_type)}); kgen knows {', '.join([*ARCHITECTURES, *MULTIMODAL])}"
        )
    architecture, given = ARCHITECTURES[document.text_type], document.text_keys
    rope = given.get("rope_parameters") or given.get("rope_scaling")
    merged = {**architecture.defaults, **given, **(rope if isinstance(rope, dict) else {})}
    ignored = {"attention_bias", "mlp_bias", "qkv_bias"} - set(architecture.bias_keys)
    # Proportional RoPE takes whole heads, and turns the rest of each by no angle.
    is_whole = not architecture.partial_rope or merged.get("rope_type") == "proportional"
    ignored |= {"partial_rotary_factor"} if is_whole else set()
    ignored |= {"num_hidden_layers"} if not (document.scheme or architecture.experts) else set()
    ignored |= {"residual_multiplier"} if not architecture.multipliers else set()
    # As in transformers, null asks for a value to be derived.
    known = {k: v for k, v in merged.items() if k not in ignored and v is not None}
    known["dtype"] = document.dtype
    with within(document.source):
        config = fields.parse(Config, {k: known[k] for k in fields.fields_of(Config) if k in known})
        options = fields.parse(
            Options, {k: known[k] for k in fields.fields_of(Options) if k in known}
        )
        sparsity = architecture.experts
        mlps = experts.mlps(sparsity, known, config.hidden_size) if sparsity else ()

    name = given.get("hidden_act", "silu")
    if architecture.gemma_style:
        name = given.get("hidden_activation") or "gelu_pytorch_tanh"
    activation = ACTIVATIONS.get(fields.normalize(name))
    if sparsity and activation != "silu":  # the only one that experts have a kernel for
        activation = None
    prefix = "model.language_model" if document.model_type in MULTIMODAL else "model"
    is_silu = activation == "silu"
    return Model(architecture, config, is_silu, activation, options, mlps, document.scheme, prefix)


@contextmanager
def _reading(source: str) -> Iterator[None]:
    with within(source):
        try:
            yield
        except CheckpointError as error:
            cause = error.__cause__ and error.__cause__.__cause__
            trail = f" <- {describe_causes(cause)}" if cause else ""
            raise KgenError(f"{error}{trail}") from error.__cause__


def _repository(source: str, revision: str | None) -> Repository | None:
    """The checkpoint, as `kgen.load` finds it. A config under another name stands alone."""
    path = Path(source).expanduser()
    if not is_hub_id(source) or path.suffix == ".json":
        if revision is not None:
            raise KgenError(f"--revision is for a model on the hub, but {source} is a path")
        if path.name == CONFIG and path.is_file():
            path = path.parent
        if not path.is_dir():
            return None
    with _reading(source):
        return Repository(str(path), revision)


def _model_type(keys: Mapping[str, Any]) -> str:
    """As `AutoConfig` has it. Those that kgen describes may be spelled in other ways."""
    normal = fields.normalize(keys["model_type"])
    if normal == "mistral" and "layer_types" in keys:
        return "ministral"
    return normal if normal in ARCHITECTURES.keys() | MULTIMODAL.keys() else str(keys["model_type"])


def _language_model(model_type: str, keys: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Its `model_type` and its keys."""
    if model_type not in MULTIMODAL:
        return model_type, keys
    whole = MULTIMODAL[model_type]
    given = fields.normalize_keys(keys.get("text_config") or {})
    if not given:
        return whole.text_type, keys if whole.defaults is None else dict(whole.defaults)
    named = fields.normalize(given.get("model_type") or model_type)
    return whole.text_type if named == model_type else named, given


def _dtype(table: Mapping[str, Any]) -> Any:
    """Older files call it `torch_dtype`."""
    return table.get("dtype") or table.get("torch_dtype")
