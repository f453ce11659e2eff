"""A model's manifest entries, from a dry run of `kgen.patch` on the meta device."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kgen.codegen import tiles
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError, quote, within
from kgen.patcher.decoder import Decoder
from kgen.patcher.engine.paged.autocast import CastDecoder
from kgen.patcher.engine.paged.runner import PagedDecoder
from kgen.patcher.errors import UnsupportedError
from kgen.patcher.features import FEATURES
from kgen.patcher.hf.context import Context
from kgen.patcher.hf.generation import adapters
from kgen.patcher.hf.walk import Walk
from kgen.patcher.kernels import Entry as Keys
from kgen.patcher.kernels import Found, KernelSet
from kgen.patcher.layer import Layer
from kgen.patcher.linear.lora import Adapter
from kgen.patcher.norm import RMSNorm
from kgen.patcher.parts import Binder, Table, find, table_of
from kgen.patcher.report import Patch
from kgen.planner import building, drafts, random_weights
from kgen.planner.config import Document
from kgen.runtime import features
from kgen.specs import spec
from kgen.workspace.starter import Entry

_WHOLE = ("hf.modules.own", "hf.generation.generate", "hf.layers", "hf.missing", "hf.fitting")
_SINGLE = tuple(name for name in FEATURES if name.startswith(("hf.modules.", "hf.recurrent.")))


class Plan(NamedTuple):
    entries: Sequence[Entry]
    architectures: Sequence[str] = ()
    left: Sequence[str] = ()  # what gets no kernel
    missing: Sequence[str] = ()  # the sections of the report on classes without a part


class Options(NamedTuple):
    ranks: int = 1  # the GPUs that share each GEMM
    trains: bool = False
    fallbacks: bool = False  # with kernels for the modules of whole layers
    paged: bool = False
    lora_rank: int | None = None
    speculative: bool = False
    assistant: Document | None = None


class _Lora(NamedTuple):
    rank: int
    targets: str  # a pattern for the paths of its modules
    dtype: torch.dtype = torch.float32  # as `get_peft_model` makes them


_PEFTS_DEFAULT = r".*\.(q_proj|v_proj|qkv_proj)"
_ALL_LINEAR = ".*"


def plan(document: Document, root: Path, options: Options) -> Plan:
    ranks, trains, fallbacks, paged, lora_rank, speculative, assistant = options
    model, described = building.build(document, "meta"), features.described(root)
    if document.quant_config:
        with within(document.source):
            random_weights.pack(model, document.quant_config.scheme_of, torch.device("meta"))
    run = _DryRun(model, table_of(features.everything(root)), root, ranks)
    whole = run.walk(*_WHOLE)
    if run.errors:
        raise KgenError(f"{document.source}: {run.errors[0]}")
    if ranks > 1 and "generate" not in whole.swapped:
        reason = whole.left.get("generate", "it does not generate")
        raise KgenError(f"--tp {ranks} is not for this {document.model_type}: {reason}")
    layers = [name for name, each in model.named_modules() if isinstance(run.part_of(each), Layer)]
    is_served = ranks > 1 or (bool(layers) and whole.swapped.keys() >= {*layers})
    # torch's own code would unpack a quantized weight for each call.
    needs_single = document.adapter or document.quant_config or not is_served
    single = _SINGLE if fallbacks or needs_single else ()
    single = tuple(name for name in single if ranks == 1 or name.endswith(("norms", "residual")))
    reached = run.walk(*single)
    if document.adapter and ranks == 1:
        run.walk("hf.modules.linears", remark="Under an adapter: ")
        if document.adapter.get("peft_type") == "LORA" and "generate" in whole.swapped:
            with suppress(UnsupportedError):  # single modules serve it then
                _add_to_the_loop(run, document, [_stored_lora(document.adapter, model.dtype)])
    if _give_own_orders(model):
        run.walk(*_WHOLE, *single, remark="If their orders differ: ")
    if trains:
        _add_training(run, document)
    models, speculative = [model], speculative or assistant is not None
    if paged or lora_rank or speculative:
        # LoRA may be on every projection of the layers, or on those that peft takes by default.
        patterns = (_ALL_LINEAR, _PEFTS_DEFAULT)
        loras = [_Lora(lora_rank, names) for names in patterns] if lora_rank else []
        try:
            if "generate" not in whole.swapped:
                raise UnsupportedError(whole.left.get("generate", "it does not generate"))
            _add_to_the_loop(run, document, loras, paged or speculative)
            if paged and document.dtype != DType.FLOAT32:
                with suppress(UnsupportedError):  # transformers' loop serves such a call then
                    _add_autocast(run, document, loras)
            if speculative:
                models += _add_drafts(run, document, assistant)
        except UnsupportedError as error:
            raise KgenError(
                f"--paged, --lora and --speculative are not for this {document.model_type}: {error}"
            ) from None
    _add_transposed(run, document)
    if not run.entries:
        raise KgenError(f"{document.source}: has no norm or linear layer that a kernel serves")

    left = [] if layers else _count_by_class(model, reached.left)
    if layers and not single and hasattr(model.config, "text_config"):
        left.append("all but its language model")
    if "generate" in whole.left:
        left.append(f"generate's loop, since {whole.left['generate']}")
    tables = {name: table_of([file]) for name, file in described.items()}
    modules = [module for each in models for module in each.modules()]
    used = [name for name, t in tables.items() if any(find(t, m) for m in modules)]
    entries = [Entry("; ".join(uses), keys) for uses, keys in run.entries.values()]
    return Plan(entries, used, left, [str(each) for each in whole.missing])


class _DryRun(Context):
    """It notes each kernel that a swap would run, and runs none."""

    def __init__(self, model: Any, table: Table, root: Path, ranks: int) -> None:
        super().__init__(self, table)
        self.model, self._root, self._ranks = model, root, ranks
        self.entries: dict[str, tuple[dict[str, None], Keys]] = {}  # with their uses, by name
        self.errors: list[str] = []
        self.keys: dict[str, Keys] = {}  # of every kernel that was asked for
        self._uses: dict[str, str] = {}  # as their parts put them

    def find(self, family: str, **parameters: Any) -> Found:
        is_implied = dict.fromkeys(("weight_dtype", "out_dtype"), parameters["dtype"])
        kept = {k: v for k, v in parameters.items() if is_implied.get(k, ...) != v}
        try:
            kernel = spec.parse(keys := {"family": family, **kept}, root=self._root)
            if (name := kernel.name) not in self.keys:
                tiles.choose(kernel, {})  # or only `render` would find that none fits
        except KgenError as error:
            self.errors.append(f"needs a kernel that {family} cannot give: {error}")
            raise UnsupportedError(self.errors[-1]) from None
        self.keys[name] = keys
        return Found(name, print)

    def binder(self, module: Any, ranks: int | None = None) -> Binder:
        return super().binder(module, ranks or self._ranks)

    def require_plain(self, tensors: Iterable[torch.Tensor], offloaded: bool = False) -> None:
        """They are all on the meta device."""

    def kernel_set(self, uses: Mapping[str, str], dtype: torch.dtype) -> KernelSet:
        for wanted, use in uses.items():
            self._uses.setdefault(self.kernels.require(wanted, dtype=dtype).name, use)
        return super().kernel_set(uses, dtype)

    def walk(self, *names: str, remark: str = "", training: bool = False) -> Patch:
        with Walk(self.model, self, Patch(), training, False).run(
            features.built_in(*names)
        ) as done:
            planned = set(self.entries)
            for module, kernels in done.swapped.items():
                for name in (name for name in kernels.split(", ") if name not in planned):
                    self.add(remark + _any_layer(self._uses.get(name, module)), self.keys[name])
        return done

    def add(self, use: str, keys: Keys) -> None:
        name = self.find(**keys).name
        self.entries.setdefault(name, ({}, self.keys[name]))[0][use] = None


def _give_own_orders(model: Any) -> bool:
    """Only the tensors show whether the projections of one input share their activation order."""
    ordered = {n: m for n, m in model.named_modules() if getattr(m, "order", None) is not None}
    for name, module in ordered.items():
        module.order_digest = name
    return bool(ordered)


def _add_training(run: _DryRun, document: Document) -> None:
    """Under autocast the weights and the residual stream are float32, and a branch is not."""
    done = run.walk("hf.training.swaps", remark="Training: ", training=True)
    reasons = [reason for reason in done.left.values() if reason.startswith("quantized")]
    if reasons or not done.swapped:
        reason = reasons[0] if reasons else f"no architecture describes {document.model_type}"
        raise KgenError(f"--training: {reason}")
    parts = {path: run.part_of(module) for path, module in run.model.named_modules()}
    layers = [part for part in parts.values() if isinstance(part, Layer)]
    on_stream = {each.before for layer in layers for each in (layer.mixer_branch, layer.ffn_branch)}
    on_stream |= {part.final_norm for part in parts.values() if isinstance(part, Decoder)}
    for path, name in done.swapped.items():
        if not isinstance(parts[path], RMSNorm) or not name.startswith("rmsnorm"):
            continue
        if path.rpartition(".")[2] in on_stream:
            use, dtypes = "the norms of float32 weights", {"dtype": DType.FLOAT32}
        else:
            use = "the norms within a branch, under autocast"
            dtypes = {"weight_dtype": DType.FLOAT32}
            dtypes |= {"out_dtype": DType.FLOAT32} if "rounding" in run.keys[name] else {}
        run.add(f"Training: {use}", run.keys[name] | dtypes)


def _stored_lora(config: Mapping[str, Any], dtype: torch.dtype) -> _Lora:
    targets, rank = config.get("target_modules"), config.get("r")
    if not isinstance(rank, int) or not isinstance(targets, str | list):
        raise UnsupportedError("its rank or its modules are not given")
    if isinstance(targets, list):
        targets = "|".join(rf"(.*\.)?{re.escape(str(name))}" for name in targets)
    try:
        re.compile(targets)
    except re.error as error:
        raise KgenError(
            f"target_modules: {quote(targets)} is no regular expression: {error}"
        ) from None
    return _Lora(rank, _ALL_LINEAR if targets == "all-linear" else targets, dtype)


def _add_to_the_loop(
    run: _DryRun, document: Document, loras: Sequence[_Lora], paged: bool = False
) -> None:
    decoder = run.binder(run.model).bind(Decoder)
    uses = dict(PagedDecoder(decoder).kernels) if paged else {}
    for lora in loras:
        binder = run.binder(_with_adapters(run.model, f"{decoder.backbone}.layers.", lora))
        adapted = binder.bind(Decoder)
        uses |= binder.binding.kernels | binder.binding.loop_kernels
        uses |= PagedDecoder(adapted).kernels if paged else {}
    planned = set(run.entries)
    for wanted, use in uses.items():
        keys = json.loads(wanted) | {"dtype": str(document.dtype)}
        if run.find(**keys).name not in planned:
            run.add(_any_layer(use), keys)


def _add_autocast(run: _DryRun, document: Document, loras: Sequence[_Lora]) -> None:
    """For float32 weights, where the norms are launches of their own."""
    decoder, planned = run.binder(run.model).bind(Decoder), set(run.entries)
    adapted = [_with_adapters(run.model, f"{decoder.backbone}.layers.", lora) for lora in loras]
    for model in (run.model, *adapted):
        cast = CastDecoder(decoder, run.binder(model))
        norms = {"dtype": "float32", "out_dtype": str(document.dtype)}
        for wanted, use in (cast.kernels | cast.norm_kernels).items():
            dtypes = norms if wanted in cast.norm_kernels else {"dtype": str(document.dtype)}
            if run.find(**(keys := json.loads(wanted) | dtypes)).name not in planned:
                run.add(f"Under autocast: {_any_layer(use)}", keys)


def _add_drafts(run: _DryRun, document: Document, assistant: Document | None) -> list[Any]:
    """Returns the models that draft."""
    (entries, models), planned = drafts.entries(run, run.model, document, assistant), {*run.entries}
    for use, keys in entries:
        if run.find(**keys).name not in planned:
            run.add(_any_layer(use), keys)
    return models


def _with_adapters(module: Any, within: str, lora: _Lora, path: str = "") -> Any:
    """A view as `generate` makes of a peft model."""
    if isinstance(module, torch.nn.Linear):
        if not (path.startswith(within) and re.fullmatch(lora.targets, path[:-1])):
            return module
        A = torch.empty(lora.rank, module.in_features, dtype=lora.dtype, device="meta")
        return adapters.with_children(module, {"lora": Adapter(A, A, 1.0)})
    children = module.named_children()
    views = {n: _with_adapters(child, within, lora, f"{path}{n}.") for n, child in children}
    return adapters.with_children(module, views)


def _add_transposed(run: _DryRun, document: Document) -> None:
    """GPT-2's linear layers, whose kernels its users call themselves."""
    for path, module in run.model.named_modules():
        if type(module).__name__ != "Conv1D":
            continue
        if document.quant_config and document.quant_config.scheme_of(path):
            raise KgenError(f"{document.source}: {path} is a quantized Conv1D, not a Linear")
        k, n = module.weight.shape
        keys = {"family": "gemm", "n": n, "k": k, "bias": True, "dtype": document.dtype}
        run.add(f"{_any_layer(path)} (patch leaves it: pass weight.T.contiguous())", keys)


def _count_by_class(model: Any, paths: Iterable[str]) -> list[str]:
    kinds = Counter(type(model.get_submodule(path)).__name__ for path in paths)
    return [f"{count} {kind}" for kind, count in kinds.most_common()]


def _any_layer(path: str) -> str:
    return re.sub(r"(?<=\.)\d+\b", "*", path)
