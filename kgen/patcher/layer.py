"""A decoder layer: the norms and the residual adds around its mixer and its feed-forward."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from . import probes
from .batch import Batch
from .errors import UnsupportedError
from .ffn import FeedForward
from .kernels import Launch
from .mixers import Mixer
from .norm import RMSNorm
from .parts import Binder, Part, tensor
from .state import State


class Branch(NamedTuple):
    """`x + dropout(after(body(before(x))))`, by the layer's attributes."""

    body: str
    before: str | None = None
    after: str | None = None
    dropout: str | None = None


class Dropout(Part):
    dropouts = ("p",)


@dataclass
class Layer(Part):
    """The defaults describe Llama."""

    mixer_branch: Branch = Branch("self_attn", before="input_layernorm")
    ffn_branch: Branch = Branch("mlp", before="post_attention_layernorm")
    multiplier: str | None = None  # the attribute that scales both branches

    def bind(self, binder: Binder) -> None:
        binder.claim(*filter(None, [self.multiplier]))
        self.mixer: Mixer = self._bind(binder, self.mixer_branch, Mixer)
        self.ffn: FeedForward = self._bind(binder, self.ffn_branch, FeedForward)
        self._adds = {
            name: binder[name].kernel(**_norm_then_add(binder[name].bind(RMSNorm)))
            for name in filter(None, (self.mixer_branch.after, self.ffn_branch.after))
        }
        for path, module in binder.module.named_modules():
            if binder[path].path not in binder.binding.claims:
                raise UnsupportedError(f"no part stands for its {path}, a {type(module).__name__}")

    def forward(self, launch: Launch, layer: Any, x: Any, state: State, batch: Batch) -> Any:
        projected = self.project(launch, layer, x)
        mixed = self.mixer.mix(launch, self.mixer_of(layer), projected, state, batch)
        return self.finish(launch, layer, x, mixed)

    def mixer_of(self, layer: Any) -> Any:
        return layer._modules[self.mixer_branch.body]

    def project(self, launch: Launch, layer: Any, x: torch.Tensor) -> torch.Tensor:
        """All that comes before the mixing of tokens."""
        norm = _weight(layer, self.mixer_branch.before)
        return self.mixer.project(launch, self.mixer_of(layer), x, norm)

    def finish(self, launch: Launch, layer: Any, x: torch.Tensor, mixed: torch.Tensor) -> Any:
        """All that comes after it."""
        x = self.add_mixed(launch, layer, mixed, x)
        return self.add_ffn(launch, layer, x, x)

    def add_mixed(self, launch: Launch, layer: Any, mixed: torch.Tensor, residual: Any) -> Any:
        after = self.mixer_branch.after
        y = self.mixer.output(launch, self.mixer_of(layer), mixed, None if after else residual)
        return launch(self._adds[after], y, residual, _weight(layer, after)) if after else y

    def add_ffn(self, launch: Launch, layer: Any, x: torch.Tensor, residual: Any) -> Any:
        body, before, after, _ = self.ffn_branch
        module, norm = layer._modules[body], _weight(layer, before)
        y = self.ffn.forward(launch, module, x, norm, None if after else residual)
        return launch(self._adds[after], y, residual, _weight(layer, after)) if after else y

    def finish_unfused(self, layer: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """From the mixer's output `y` on, with the layer's own modules and without dropout."""

        def added(x: torch.Tensor, y: torch.Tensor, norm: str | None) -> torch.Tensor:
            y = normalized(layer, norm, y)
            return x + (y * self._alpha(layer) if self.multiplier else y)

        second, x = self.ffn_branch, added(x, y, self.mixer_branch.after)
        return added(
            x, getattr(layer, second.body)(normalized(layer, second.before, x)), second.after
        )

    def probe(self, layer: Any) -> None:
        """How it joins its modules, whatever those compute."""
        first, mixer = self.mixer_branch, _Recorder(self.returned)
        names = filter(None, (first.dropout, self.ffn_branch.dropout))
        dropouts = {name: probes.unseen(nn.Identity()) for name in names}
        twin = probes.small(layer, **dropouts, **{first.body: mixer})
        named = list(inspect.signature(type(layer).forward).parameters.values())[2:]
        passed = (p for p in named if p.kind != p.VAR_KEYWORD and p.default in (None, p.empty))
        given = {p.name: object() for p in passed if p.name != "use_cache"}
        for x, _ in probes.trials(twin):
            got = twin(x.clone(), **given)
            if not self.is_passed_on(given, mixer.given):
                raise probes.MismatchError("it gives its mixer other arguments")
            y = mixer.marker(normalized(twin, first.before, x))
            probes.require_close("its result", got, self.finish_unfused(twin, x, y))

    def is_passed_on(self, given: dict[str, Any], received: dict[str, Any]) -> bool:
        return received == given

    def returned(self, y: Any) -> Any:
        """What the mixer's module returns, if its result is `y`."""
        return y, None

    def _alpha(self, layer: Any) -> float:
        return float(getattr(layer, self.multiplier)) if self.multiplier else 1.0

    def _bind(self, binder: Binder, branch: Branch, kind: Any) -> Any:
        alpha = self._alpha(binder.module)
        if branch.after and alpha != 1:
            raise UnsupportedError("no kernel scales a branch after its norm")
        if branch.dropout:
            binder[branch.dropout].bind(Dropout)
        norm = binder[branch.before].bind(RMSNorm) if branch.before else None
        return binder[branch.body].bind(kind, norm, None if branch.after else alpha)


class _Recorder(nn.Module):
    def __init__(self, returned: Any) -> None:
        super().__init__()
        self.marker, self._returned = probes.Marker(), returned
        probes.unseen(self)

    def forward(self, hidden_states: torch.Tensor, **given: Any) -> Any:
        self.given = {n: v for n, v in given.items() if v is not None and n != "use_cache"}
        return self._returned(self.marker(hidden_states))


def normalized(layer: Any, norm: str | None, x: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = getattr(layer, norm)(x) if norm else x
    return result


def _weight(layer: Any, norm: str | None) -> Any:
    return tensor(layer._modules[norm], "weight") if norm else None


def _norm_then_add(norm: RMSNorm) -> dict[str, Any]:
    return {"family": "rmsnorm", "hidden_size": norm.width, **norm.parameters, "epilogue": "add"}
