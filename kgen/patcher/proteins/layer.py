"""Boltz's Pairformer layers, with each residual add inside the kernel that makes its update."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..errors import UnsupportedError
from ..hf import guard
from ..hf.swap import Declined, Swap
from ..report import Patch
from . import probing
from .attention import Attention
from .module import PairModule
from .multiplication import Multiplication
from .transition import Transition

Step = Callable[[torch.Tensor], torch.Tensor]  # gives z plus its update

_HOME, _NAMES = "boltz.model.layers.pairformer", ("PairformerLayer", "PairformerNoSeqLayer")
_STEPS: dict[str, type[PairModule]] = {
    "tri_mul_out": Multiplication,
    "tri_mul_in": Multiplication,
    "tri_att_start": Attention,
    "tri_att_end": Attention,
    "transition_z": Transition,
}
_CHUNK = "chunk_size_tri_attn"
_OPTIONS = (_CHUNK, "use_kernels", "use_cuequiv_mul", "use_cuequiv_attn")
_PAIR_INPUTS, _ALL_INPUTS = ("z", "pair_mask"), ("s", "z", "mask", "pair_mask")


def swap_for(module: nn.Module, swaps: Mapping[nn.Module, Swap]) -> Swap | None:
    """If it is such a layer, and all of its five modules have kernels."""
    if type(module).__module__ != _HOME or type(module).__name__ not in _NAMES:
        return None
    found: dict[str, Any] = {name: swaps.get(getattr(module, name, module)) for name in _STEPS}
    is_served = all(isinstance(found[name], kind) for name, kind in _STEPS.items())
    return Layer(module, found) if is_served else None


class Layer(Swap):
    def __init__(self, module: Any, swaps: Mapping[str, PairModule]) -> None:
        self._swaps = swaps
        self._names = tuple(inspect.signature(type(module).forward).parameters)[1:]
        self._inputs = _ALL_INPUTS if "s" in self._names else _PAIR_INPUTS
        if self._names != (*self._inputs, *_OPTIONS) or not _is_wired_as_ours(module, self._inputs):
            raise UnsupportedError("its forward is not the one that kgen knows")
        self.watch = guard.Watch(module, dict.fromkeys(["", *_STEPS], ()))
        self.kernel_name = ", ".join(swap.kernel_name for swap in swaps.values())

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        given = {**dict(zip(self._names, arguments, strict=False)), **keywords}
        is_whole = all(name in given for name in self._inputs) and all(
            n in self._names for n in given
        )
        if len(given) < len(arguments) + len(keywords) or not is_whole:
            return Declined("it was called with unusual arguments")
        if module.training and module.dropout:
            return Declined("it computes something else in training")
        if reason := guard.tensors(given["z"]) or guard.dtypes(given["z"]):
            return Declined(reason)
        if given["z"].ndim != 4:
            return Declined("its input is not one batch of pair representations")

        z = given["z"] = given["z"].float()  # as its float32 dropout mask would make it
        steps, names = [], []
        for name, swap in self._swaps.items():
            child = getattr(module, name)
            mask = None if name == "transition_z" else given["pair_mask"]
            options = {"chunk_size": given.get(_CHUNK)} if isinstance(swap, Attention) else {}
            reason = swap.watch.change(child)
            call = Declined(reason) if reason else swap.admit(child, z, mask, options)
            if isinstance(call, Declined):
                return call
            if call.effect.adds or call.effect.in_place:
                return Declined("one of its modules adds its own residual")
            added = call._replace(effect=call.effect._replace(adds=True))
            steps.append(functools.partial(swap.launch, added))
            names.append(call.kernel.name)
        for name in names:
            patch.count_call(name)
        return _forward(module, steps, given)


def _forward(layer: Any, steps: Sequence[Step], inputs: Mapping[str, Any]) -> Any:
    z = inputs["z"]
    # Boltz draws four dropout masks even in inference, and a seed must give the same structure.
    for axes in ((z.shape[1], 1), (z.shape[1], 1), (z.shape[1], 1), (1, z.shape[2])):
        torch.rand((len(z), *axes, 1), dtype=torch.float32, device=z.device)
    for step in steps:
        z = step(z)
    if "s" not in inputs:
        return z
    with torch.autocast("cuda", enabled=False):
        s = inputs["s"].float()
        normalized = layer.pre_norm_s(s)
        s = s + layer.attention(s=normalized, z=z, mask=inputs["mask"].float(), k_in=normalized)
        return layer.s_post_norm(s + layer.transition_s(s)), z


def _is_wired_as_ours(layer: nn.Module, names: Sequence[str]) -> bool:
    """Both forwards run with a different small function in the place of each module."""
    twin: Any = probing.without_hooks(layer, {}).eval()
    twin._modules = {name: functools.partial(_marked, n) for n, name in enumerate(twin._modules)}
    shapes = {"s": (2, 3, 4), "z": (2, 3, 3, 4), "mask": (2, 3), "pair_mask": (2, 3, 3)}
    generator = torch.Generator().manual_seed(0)
    inputs = {
        n: torch.rand(shapes[n], generator=generator, dtype=torch.float32, device="cpu")
        for n in names
    }

    def step(name: str, z: torch.Tensor) -> Any:
        return z + getattr(twin, name)(z, None if name == "transition_z" else inputs["pair_mask"])

    def observed(forward: Callable[[], Any]) -> Any:
        with probing.plainly(), torch.random.fork_rng([]):
            return forward(), torch.get_rng_state()

    steps = [functools.partial(step, name) for name in _STEPS]
    try:
        torch.testing.assert_close(
            observed(lambda: _forward(twin, steps, inputs)),
            observed(lambda: type(layer).forward(twin, **inputs)),
        )
    except Exception:  # another version's layer may have other modules
        return False
    return True


def _marked(number: int, *arguments: Any, **keywords: Any) -> torch.Tensor:
    first, *others = (each for each in (*arguments, *keywords.values()) if torch.is_tensor(each))
    return torch.sin(first + number + sum(other.mean() for other in others))
