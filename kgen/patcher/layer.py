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
    inputs: tuple[str, ...] = ()  # the arguments of its forward that go to `finish`

    def bind(self, binder: Binder) -> None:
        binder.claim(*filter(None, [self.multiplier]))
        self.mixer: Mixer = self.bind_branch(binder, self.mixer_branch, Mixer)
        self.ffn: FeedForward = self.bind_branch(binder, self.ffn_branch, FeedForward)
        self.has_state = self.mixer.has_state
        self._adds = {
            name: binder[name].kernel(**binder[name].bind(RMSNorm).then("add"))
            for name in filter(None, (self.mixer_branch.after, self.ffn_branch.after))
        }
        for path, module in binder.module.named_modules():
            if binder[path].path not in binder.binding.claims:
                raise UnsupportedError(f"no part stands for its {path}, a {type(module).__name__}")

    def forward(
        self, launch: Launch, layer: Any, x: Any, state: Any, batch: Batch, *own: Any
    ) -> Any:
        projected = self.project(launch, layer, x)
        mixed = self.mixer.mix(launch, self.mixer_of(layer), projected, state, batch)
        return self.finish(launch, layer, x, mixed, *own)

    def mixer_of(self, layer: Any) -> Any:
        return layer._modules[self.mixer_branch.body]

    def project(self, launch: Launch, layer: Any, x: torch.Tensor) -> torch.Tensor:
        """All that comes before the mixing of tokens."""
        norm = weight_of(layer, self.mixer_branch.before)
        return self.mixer.project(launch, self.mixer_of(layer), x, norm)

    def finish(self, launch: Launch, layer: Any, x: torch.Tensor, mixed: Any, *own: Any) -> Any:
        """All that comes after it."""
        x = self.add_mixed(launch, layer, mixed, x)
        return self.add_ffn(launch, layer, x, x)

    def finish_in_float32(
        self, launch: Launch, layer: Any, residual: Any, mixed: Any, *own: Any
    ) -> None:
        """Under autocast. A subclass with a `finish` of its own is served only if it has this."""
        residual.add(self.add_mixed(launch, layer, mixed, residual.zeros))
        residual.add(self.add_ffn(launch, layer, residual.ffn_input(), residual.zeros))

    def add_mixed(self, launch: Launch, layer: Any, mixed: torch.Tensor, residual: Any) -> Any:
        after = self.mixer_branch.after
        y = self.mixer.output(launch, self.mixer_of(layer), mixed, None if after else residual)
        return launch(self._adds[after], y, residual, weight_of(layer, after)) if after else y

    def add_ffn(self, launch: Launch, layer: Any, x: torch.Tensor, residual: Any) -> Any:
        body, before, after, _ = self.ffn_branch
        module, norm = layer._modules.get(body, layer), weight_of(layer, before)
        y = self.ffn.forward(launch, module, x, norm, None if after else residual)
        return launch(self._adds[after], y, residual, weight_of(layer, after)) if after else y

    def finish_unfused(self, layer: Any, x: torch.Tensor, y: torch.Tensor, *own: Any) -> Any:
        """From the mixer's output `y` on, with the layer's own modules and without dropout."""

        def added(x: torch.Tensor, y: torch.Tensor, norm: str | None) -> torch.Tensor:
            y = normalized(layer, norm, y)
            return x + (y * self.alpha(layer) if self.multiplier else y)

        second, x = self.ffn_branch, added(x, y, self.mixer_branch.after)
        return added(x, self.ffn_unfused(layer, x), second.after)

    def ffn_unfused(self, layer: Any, x: torch.Tensor) -> Any:
        return getattr(layer, self.ffn_branch.body)(normalized(layer, self.ffn_branch.before, x))

    def idle_bytes(self, layer: Any, tokens: int) -> float:
        return self.ffn.idle_bytes(layer._modules.get(self.ffn_branch.body, layer), tokens)

    def probe(self, layer: Any) -> None:
        """How it joins its modules, whatever those compute."""
        first, mixer = self.mixer_branch, _Recorder(self.returned)
        twin = probes.small(layer, **self.stand_ins(), **{first.body: mixer})
        named = list(inspect.signature(type(layer).forward).parameters.values())[2:]
        passed = (p for p in named if p.kind != p.VAR_KEYWORD and p.default in (None, p.empty))
        given = {p.name: object() for p in passed if p.name not in ("use_cache", *self.inputs)}
        for x, _ in probes.trials(twin):
            own = {name: probes.random(*x.shape) for name in self.inputs}
            got = twin(x.clone(), **given, **own)
            if not self.is_passed_on(given, mixer.given):
                raise probes.MismatchError("it gives its mixer other arguments")
            y = mixer.marker(normalized(twin, first.before, x))
            probes.require_close("its result", got, self.finish_unfused(twin, x, y, *own.values()))

    def stand_ins(self) -> dict[str, Any]:
        """For the probe: those of its modules that a Marker cannot stand for."""
        names = filter(None, (self.mixer_branch.dropout, self.ffn_branch.dropout))
        return {name: probes.unseen(nn.Identity()) for name in names}

    def is_passed_on(self, given: dict[str, Any], received: dict[str, Any]) -> bool:
        return received == given

    def returned(self, y: Any) -> Any:
        """What the mixer's module returns, if its result is `y`."""
        return y, None

    def alpha(self, layer: Any) -> float:
        return float(getattr(layer, self.multiplier)) if self.multiplier else 1.0

    def bind_branch(self, binder: Binder, branch: Branch, kind: Any) -> Any:
        alpha = self.alpha(binder.module)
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


def weight_of(layer: Any, norm: str | None) -> Any:
    return tensor(layer._modules[norm], "weight") if norm else None
