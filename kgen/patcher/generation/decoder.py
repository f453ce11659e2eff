"""A language model as kernels, from tokens to logits, around an attention that is supplied."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import guard, linears, shards
from ..anatomy import Parts
from ..architectures import ARCHITECTURES, MULTIMODAL, Architecture, identify
from ..block import Block
from ..guard import UnsupportedError
from ..kernels import Kernels, KernelSet, Launch
from . import adapters, mixed_precision, stock


class Attention(NamedTuple):
    """What one layer's config says of its attention."""

    window: int  # 0 for none
    soft_cap: float
    rope: str | None  # the layer type whose angles it takes, "" for the only ones, or none


class Inspected(NamedTuple):
    """A model as it is for one call of `generate`."""

    model: Any
    view: Any  # the same without its merged adapters, which all of the following are taken from
    backbone: Any
    layers: list[Parts]
    head: list[torch.Tensor]  # its GEMM's operands
    weights: list[torch.Tensor]  # all that a step reads of it, the last norm's first
    attentions: list[Attention]
    multipliers: tuple[float, float, float | None]  # the embedding's, the logits' divisor and cap

    @property
    def norm_weight(self) -> torch.Tensor:
        return self.weights[0]

    @property
    def group(self) -> Any:
        """Of the processes that share its weights, if there are several."""
        return shards.group(self.layers[0].attention.closing)

    @property
    def has_flash_window(self) -> bool:
        is_flash = self.backbone.config._attn_implementation.startswith("flash")
        return is_flash and any(each.window for each in self.attentions)

    def angles(self, kind: str, positions: torch.Tensor) -> list[torch.Tensor]:
        """The cosines and sines of one kind of layer. transformers has each twice."""
        found = self.backbone.rotary_emb(self.norm_weight, positions, *[kind] * bool(kind))
        return [values.narrow(-1, 0, values.shape[-1] // 2) for values in found]


# From a layer's number, its parts, its attention and its projections, to the input of `o_proj`.
Attend = Callable[[int, Parts, Attention, torch.Tensor], torch.Tensor]


class Decoder:
    """It holds no module, so copies of a model can share it."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        self.architecture, self.path = recognize(model)
        self.is_text_only = self.path == "model"
        model = self._view(model)
        backbone, head = self.backbone(model), model.lm_head
        layers = backbone.layers
        if not layers or any(identify(m) != (self.architecture, "DecoderLayer") for m in layers):
            raise UnsupportedError("its layers are not its architecture's own")
        self._blocks = [Block(layer, self.architecture, kernels) for layer in layers]
        self.sizes, self.modeling = self._blocks[0].sizes, self._blocks[0].modeling
        # Dense layers may lie among sparse ones, and each may have its weights packed its own way.
        varying: dict[str, Any] = {"intermediate": 0, "experts": None, "packed": {}}
        if any(replace(b.sizes, **varying) != replace(self.sizes, **varying) for b in self._blocks):
            raise UnsupportedError("its layers differ in size")
        if (
            identify(backbone.norm) != (self.architecture, "RMSNorm")
            or getattr(backbone.norm, self.architecture.eps_name) != self.sizes.eps
            or not linears.is_linear(head)
            or head.bias is not None
        ):
            raise UnsupportedError("its last norm or its head is not its architecture's own")
        embedding = backbone.embed_tokens
        if identify(backbone.rotary_emb) != (self.architecture, "RotaryEmbedding") or not (
            type(embedding) is nn.Embedding or identify(embedding)[0] == self.architecture
        ):
            raise UnsupportedError("its embeddings are not its architecture's own")

        # The embedding and the angles come from their own modules, but not at every step.
        paths = ["", "model", self.path, "lm_head", f"{self.path}.norm"]
        guard.require_stock(*map(model.get_submodule, paths))
        paths += [f"{self.path}.{name}" for name in ("embed_tokens", "rotary_emb")]
        paths += [f"{self.path}.layers.{index}" for index in range(len(layers))]
        settings: dict[str, Sequence[str]] = dict.fromkeys(paths, ())
        settings[f"{self.path}.norm"] = (self.architecture.eps_name,)
        settings["lm_head"] = linears.settings(head)
        wrappers = shards.WRAPPERS if self.sizes.ranks > 1 else ()
        self._watch: guard.Watch = guard.Watch(model, settings, (*wrappers, *stock.IDLE_HOOKS))
        if shards.ranks(head) > 1:
            shards.require_style(head, self.sizes.ranks, by_columns=True, is_whole=True)

        entries = self.sizes.step_kernels(linears.shape(head)[0], linears.packing(head))
        entries["head"]["n"] = linears.local_shape(head)[0]  # a last shard may be shorter
        sizes = [block.sizes for block in self._blocks]
        self._kinds = [sizes.index(each) for each in sizes]  # the first layer that is alike
        for kind in dict.fromkeys(self._kinds):
            entries |= {f"{kind}: {role}": e for role, e in sizes[kind].block_kernels().items()}
        self.kernels = KernelSet(kernels, entries, self._blocks[0].kernels.dtype)

    def backbone(self, model: Any) -> Any:
        return model.get_submodule(self.path)

    def inspect(self, model: Any) -> Inspected | str:
        """Or why the step would not give what the model's forward gives now."""
        seen = self._inspect(model, model)
        if not isinstance(seen, str):  # so a plain model never pays for a search for adapters
            return seen
        try:
            view = self._view(model)
        except UnsupportedError as reason:
            return str(reason)
        return seen if view is model else self._inspect(model, view)

    def _view(self, model: Any) -> Any:
        """An adapter elsewhere, as on a vision tower, has no part in a step."""
        return adapters.merged_view(model, self.path, "lm_head")

    def _inspect(self, model: Any, view: Any) -> Inspected | str:
        if reason := self._watch.change(view) or stock.loop_mismatch(model):
            return reason
        backbone = self.backbone(view)
        config, layers, norm = backbone.config, backbone.layers, backbone.norm.weight
        if reason := mixed_precision.watchers(model, norm):
            return reason
        if not len(layers) == config.num_hidden_layers == len(self._blocks):
            return "layers were added or removed"
        if [layer.self_attn.layer_idx for layer in layers] != list(range(len(layers))):
            return "its layers were reordered"
        if reason := stock.attention_mismatch(self.modeling, config._attn_implementation):
            return reason
        if getattr(config, "use_bidirectional_attention", False) or not getattr(
            config, "is_causal", True
        ):
            return "its attention is not causal"
        if backbone.embed_tokens.max_norm is not None:
            return "its embedding changes its own weights"
        if any(map(_drops_cache, layers)):
            return "gradient checkpointing drops its cache in training mode"
        ends, packed = [shards.local(backbone.embed_tokens.weight)], list[torch.Tensor]()
        head = linears.operands([view.lm_head], ends, packed)
        if reason := guard.tensors(norm, *ends, *packed):
            return reason
        if any(weight.dtype != norm.dtype for weight in ends):
            return "its weights differ in dtype"
        found, weights = [], [norm, *ends, *packed, *backbone.embed_tokens.buffers()]
        for block, layer in zip(self._blocks, layers, strict=True):
            if isinstance(parts := block.inspect(layer, norm), str):
                return parts
            found.append(parts)
            weights += parts.tensors + parts.packed
        attentions, multipliers = self.attentions(view), self.multipliers(view)
        return Inspected(model, view, backbone, found, head, weights, attentions, multipliers)

    def attentions(self, model: Any) -> list[Attention]:
        architecture, backbone = self.architecture, self.backbone(model)
        config, found = backbone.config, []
        kinds = config.layer_types if architecture.windows == "layer_types" else None
        for index, layer in enumerate(backbone.layers):
            kind = kinds[index] if kinds else ""
            has_window = architecture.windows == "all" or kind == "sliding_attention"
            # Where transformers lets SDPA run such a model at all, it leaves the cap out.
            has_cap = architecture.caps_attention and config._attn_implementation != "sdpa"
            rope = kind if architecture.rope_by_layer_type else ""
            attention = Attention(
                window=(has_window and config.sliding_window) or 0,
                soft_cap=(has_cap and layer.self_attn.attn_logit_softcapping) or 0.0,
                rope=rope if getattr(layer.self_attn, "use_rope", True) else None,
            )
            found.append(attention)
        return found

    def multipliers(self, model: Any) -> tuple[float, float, float | None]:
        if self.architecture.multipliers:
            return self.backbone(model).embedding_multiplier, model.config.logits_scaling, None
        caps = self.architecture.gemma_style and self.is_text_only
        return 1.0, 1.0, model.config.final_logit_softcapping if caps else None

    def query_scales(self, seen: Inspected, position_ids: torch.Tensor) -> torch.Tensor:
        return self._blocks[0].query_scales(seen.layers[0].layer, position_ids)

    def hidden_states(
        self, launch: Launch, seen: Inspected, tokens: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        x: torch.Tensor = seen.backbone.embed_tokens(tokens)
        if (factor := seen.multipliers[0]) != 1:
            x = x * factor
        for index, (block, parts) in enumerate(zip(self._blocks, seen.layers, strict=True)):
            own = partial(_launch_of_kind, launch, self._kinds[index])
            x = block.run(own, parts, x, partial(attend, index, parts, seen.attentions[index]))
        return x

    def logits(self, launch: Launch, seen: Inspected, x: torch.Tensor) -> torch.Tensor:
        head, (_, divisor, cap) = seen.view.lm_head, seen.multipliers
        logits = launch("head", x, *seen.head, seen.norm_weight)
        if shards.ranks(head) > 1:
            logits = shards.gathered(logits, [head])
        logits = logits if divisor == 1 else logits / divisor
        return capped(logits, cap)


def capped(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _drops_cache(layer: Any) -> bool:
    """Older releases checkpoint in `__call__`, also without gradients."""
    checkpoints = layer.training and layer.gradient_checkpointing
    return bool(checkpoints and type(layer).__call__ is not nn.Module.__call__)


def _launch_of_kind(launch: Launch, kind: int, role: str, /, *arguments: Any) -> torch.Tensor:
    return launch(f"{kind}: {role}", *arguments)


def recognize(model: Any) -> tuple[Architecture, str]:
    """Its architecture, and the path of the module that has its layers."""
    architecture, role = identify(model)
    path, kind = "model", type(model)
    if role != "ForCausalLM":
        names = {
            (
                f"transformers.models.{name}.modeling_{name}",
                f"{each.class_prefix}ForConditionalGeneration",
            )
            for name, each in MULTIMODAL.items()
        }
        is_known = (kind.__module__, kind.__name__) in names
        path = "model.language_model"
        architecture = identify(model.get_submodule(path))[0] if is_known else None
    if architecture is None or identify(model.get_submodule(path)) not in (
        (architecture, "Model"),
        (architecture, "TextModel"),
    ):
        known = ", ".join(ARCHITECTURES)
        raise UnsupportedError(f"{kind.__name__} is none of the architectures {known}")
    return architecture, path
