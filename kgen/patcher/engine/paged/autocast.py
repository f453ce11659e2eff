"""Float32 weights under autocast: 16-bit copies for one call, and a float32 residual stream."""

import copy
from typing import Any, NamedTuple

import torch

from ...decoder import Decoder
from ...errors import UnsupportedError
from ...kernels import Launch, request
from ...layer import Layer, weight_of
from ...mixers.none import NoMixer
from ...norm import RMSNorm
from ...parts import Binder
from .. import Snapshot
from .runner import PagedDecoder


class _Norm(NamedTuple):
    name: str  # the layer's attribute
    kernel: str


class CastDecoder(PagedDecoder):
    """Autocast rounds the residual stream only after a norm, so the norms leave the GEMMs.

    Rounding it before them too would take a rollout much further from the trainer's forward.
    """

    def __init__(self, decoder: Decoder, binder: Binder) -> None:
        layers, bare = binder[decoder.backbone]["layers"], copy.copy(decoder)
        pairs = zip(decoder.layers, layers.module._modules, strict=True)
        bound = [_without_norms(layer, layers[name]) for layer, name in pairs]
        if binder.binding.is_sharded:
            raise UnsupportedError("no kernel takes float32 shards under autocast")
        bare.layers, self.norms = [layer for layer, _ in bound], [norms for _, norms in bound]
        super().__init__(bare)
        self.source = decoder
        self.kernels |= binder.binding.kernels
        # These take float32, and give the dtype of the products.
        requests = (norm.kernel for own in self.norms for norm in own if norm)
        self.norm_kernels = dict.fromkeys(requests, "the norms before the branches")


def _without_norms(source: Layer, binder: Binder) -> tuple[Layer, list[_Norm | None]]:
    """The layer bound anew, and the norm that must now run before each of its branches."""
    kind, layer = type(source), copy.copy(source)
    finishing = next(vars(each) for each in kind.__mro__ if "finish" in vars(each))
    if kind.forward is not Layer.forward or "finish_in_float32" not in finishing:
        raise UnsupportedError(f"its {kind.__name__} has no float32 form")
    first, second = (
        _Norm(name, request(**binder[name].bind(RMSNorm).entry, weight_dtype="float32"))
        if name
        else None
        for name in (source.mixer_branch.before, source.ffn_branch.before)
    )
    layer.mixer_branch = source.mixer_branch._replace(before=None)
    layer.ffn_branch = source.ffn_branch._replace(before=None)
    try:
        layer.bind(binder)
    except UnsupportedError:  # a router's kernel cannot do without its norm
        layer.ffn_branch, second = source.ffn_branch, None
        layer.bind(binder)
    return layer, [first, second]


class Cast:
    """Autocast makes such copies in each forward."""

    def __init__(self, model: Snapshot, paged: CastDecoder, weights: list[torch.Tensor]) -> None:
        """`weights` are those that the kernels need in the dtype of their products."""
        self._sources = weights
        self._copies = [torch.empty_like(weight, dtype=model.dtype) for weight in weights]
        self.refresh()
        by_source = dict(zip(map(id, weights), self._copies, strict=True))
        called = (model.embedding, model.rotary)
        twins = {id(module): module for module in called}
        module = _twin(model.module, by_source, twins)
        decoder: Any = copy.copy(model.decoder)
        layers = zip(decoder.layers, paged.norms, model.backbone.layers, strict=True)
        decoder.layers = [_Float32Layer(*each, model.dtype) for each in layers]
        mixers = [(mixer, twins[id(own)], settings) for mixer, own, settings in model.mixers]
        like = by_source[id(model.like)]
        self.model = model._replace(decoder=decoder, module=module, like=like, mixers=mixers)

    def refresh(self) -> None:
        torch._foreach_copy_(self._copies, self._sources)


class _Float32Layer:
    def __init__(self, layer: Layer, norms: list[_Norm | None], source: Any, dtype: Any) -> None:
        """`source` is the layer's module, with its float32 weights."""
        self._layer, self._context, self.has_state = layer, (source, norms, dtype), layer.has_state

    def forward(
        self, launch: Launch, module: Any, x: Any, state: Any, batch: Any, *own: Any
    ) -> Any:
        layer, residual, mixed = self._layer, Residual(x, launch, *self._context), None
        if not isinstance(layer.mixer, NoMixer):
            projected = layer.project(launch, module, residual.mixer_input())
            mixed = layer.mixer.mix(launch, layer.mixer_of(module), projected, state, batch)
        layer.finish_in_float32(launch, module, residual, mixed, *own)
        return residual.x


class Residual:
    """The float32 stream on its way through one layer."""

    def __init__(
        self, x: torch.Tensor, launch: Launch, layer: Any, norms: list[_Norm | None], dtype: Any
    ) -> None:
        self.x, self.layer, self._launch, self._norms = x, layer, launch, norms
        self.zeros = torch.zeros_like(x, dtype=dtype)  # for the kernels that add a residual

    def add(self, branch: torch.Tensor) -> None:
        self.x += branch

    def mixer_input(self) -> torch.Tensor:
        return self._after(self._norms[0])

    def ffn_input(self) -> torch.Tensor:
        return self._after(self._norms[1])

    def rounded(self) -> torch.Tensor:
        return self.x.to(self.zeros.dtype)

    def _after(self, norm: _Norm | None) -> torch.Tensor:
        if norm is None:
            return self.rounded()
        y: torch.Tensor = self._launch(norm.kernel, self.x, weight_of(self.layer, norm.name))
        return y


def _twin(module: Any, copies: dict[int, torch.Tensor], twins: dict[int, Any]) -> Any:
    """Like the module, with those copies in the place of their sources."""
    if module is not None and id(module) not in twins:
        twin = twins[id(module)] = object.__new__(type(module))
        vars(twin).update(vars(module))
        for kind in ("_parameters", "_buffers"):
            vars(twin)[kind] = {n: copies.get(id(t), t) for n, t in vars(module)[kind].items()}
        twin._modules = {n: _twin(child, copies, twins) for n, child in module._modules.items()}
    return twins.get(id(module))
