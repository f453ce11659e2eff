"""A module that one kernel of the pair stack serves, known by what it computes."""

import inspect
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from ..errors import UnsupportedError
from ..hf import guard
from ..hf.guard.backward import backward_hooks
from ..hf.recomputation import Recomputed
from ..hf.swap import Declined
from ..kernels import Found, Kernels, request
from ..report import Patch
from . import probing
from .probing import Effect, Form, Layers, Probe

Options = Mapping[str, Any]  # a call's arguments beyond its input and its mask
_SETTING_TYPES = (bool, int, float, str, tuple, type(None), torch.dtype)
_last_found: dict[type, list[Form]] = {}  # a model's many modules have only a few forms


class LookalikeError(UnsupportedError):
    """Its layers have the shapes of a pair module's, but it computes something else."""


class Plan(NamedTuple):
    request: str
    effect: Effect


class Call(NamedTuple):
    """One that has passed the guard."""

    kernel: Found
    mask: torch.Tensor | None
    weights: dict[str, torch.Tensor]
    effect: Effect
    options: Options


class PairModule(Recomputed):
    family: ClassVar[str]
    # The options that the projects have. What flags and chunks do in a module is probed.
    flags: ClassVar[Sequence[str]] = ()
    chunks: ClassVar[Sequence[str]] = ()  # each is a size, or None
    back_ends: ClassVar[Sequence[str]] = ()  # each chooses another implementation of the update
    further_gains: ClassVar[Sequence[float]] = ()  # of probes that a form must match as well

    @staticmethod
    @abstractmethod
    def forms(module: nn.Module) -> Iterator[Form]:
        """Every way in which its layers have the kernel's shapes."""

    @staticmethod
    @abstractmethod
    def definition(layers: Layers, x: torch.Tensor, mask: Any) -> torch.Tensor:
        """What the kernel computes."""

    @classmethod
    def has_its_shapes(cls, module: nn.Module) -> bool:
        return next(cls.forms(module), None) is not None

    def __init__(self, module: Any, kernels: Kernels, backward: bool = False) -> None:
        """With `backward` it serves calls that need gradients, and its weights may move later."""
        modules = dict(module.named_modules())
        self.parts, self._kernels, self._backward = list(modules)[1:], kernels, backward
        if not backward:
            guard.require_plain(module.parameters(), offloaded=hasattr(module, "_hf_hook"))
        self.watch = guard.Watch(module, {path: _settings(m) for path, m in modules.items()})
        epsilons = {part.eps for part in modules.values() if hasattr(part, "eps")}
        if len(epsilons) != 1:
            raise LookalikeError("its norms do not have one eps")
        self._read_signature(module)
        with probing.plainly():
            probe, layers = self._recognize(module, *epsilons)
            self._places = tuple(layers.form.places.items())
            self._parameters = layers.form.parameters
            self._learn_options(probe, layers, self._has_biases(self._weights(probe.copy)))
        plan = self._plan_of(self._defaults)
        if plan is None:
            raise UnsupportedError("its forward changes its input")
        dtype = layers.form.places["norm"].take(module, "weight").dtype
        self.kernel_name = self._first_kernel_name(plan.request, dtype)

    def fallback_reason(self, module: Any) -> str | None:
        reason = super().fallback_reason(module)
        if reason is None and self._backward:
            _, *parts = module.modules()
            return backward_hooks(*parts)
        return reason

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        given = {**dict(zip(self._names, arguments, strict=False)), **keywords}
        if len(given) < len(arguments) + len(keywords):
            return Declined("it was called with unusual arguments")
        x = given.pop(self._names[0], None)
        mask = given.pop(self._names[1], None) if self._takes_mask else None
        call = self.admit(module, x, mask, given)
        if isinstance(call, Declined):
            return call
        patch.count_call(call.kernel.name)
        dtype = guard.autocast_dtype(x) or x.dtype
        if call.effect.like_input or call.effect.like_mask:
            other = x if call.effect.like_input or mask is None else mask
            dtype = torch.promote_types(dtype, other.dtype)
        result = self.launch(call, x)
        return result if call.effect.in_place else result.to(dtype)

    def admit(self, module: Any, x: Any, mask: Any, given: Options) -> Call | Declined:
        options = {**self._defaults, **given}
        plan = self._plan_of(options)
        if plan is None:
            return Declined("it was called with options that kgen does not know")
        if not self._serves_training and any(part.training for part in module.modules()):
            return Declined("it computes something else in training")
        if reason := self._fallback_reason(module, x, mask, plan.effect):
            return Declined(reason)
        compute_dtype, weights = guard.autocast_dtype(x) or x.dtype, self._weights(module)
        for key, weight in weights.items():
            if weight.dtype not in (x.dtype, torch.float32, compute_dtype):
                return Declined("its tensors differ in dtype")
            weights[key] = weight if weight.dtype == x.dtype else weight.float()
        if x.shape[-1:] != (self._parameters["dim"],) or not self._fits(x, mask):
            return Declined("its input or its mask has a shape that the kernel does not take")
        kernel = self._kernels.get(plan.request, dtype=x.dtype, compute_dtype=compute_dtype)
        if isinstance(kernel, str):
            return Declined(kernel)
        mask = None if mask is None else mask.expand(x.shape[:-1])
        return Call(kernel, mask, weights, plan.effect, options)

    def _fallback_reason(self, module: Any, x: Any, mask: Any, effect: Effect) -> str | None:
        _, *parts = module.modules()
        weights = (w for part in parts for w in part._parameters.values() if w is not None)
        tensors = [x, *([] if mask is None else [mask]), *weights]
        if not self._backward or effect.in_place or getattr(mask, "requires_grad", False):
            return guard.tensors(*tensors) or guard.dtypes(x)
        with torch.no_grad():
            return guard.tensors(*tensors) or guard.dtypes(x)

    def launch(self, call: Call, x: torch.Tensor) -> Any:
        result = call.kernel.run(
            x, call.mask, call.weights, add=call.effect.adds, **self._keywords(call)
        )
        return x.copy_(result) if call.effect.in_place else result

    def _keywords(self, call: Call) -> Options:
        """Any further ones for the kernel."""
        return {}

    def _varied(self, form: Form, options: Options) -> Form:
        """What a module of this form is expected to compute with these options."""
        return form

    def _has_mask(self, names: Sequence[str]) -> bool:
        if len(names) < 2:
            raise LookalikeError("its forward does not name its input and its mask")
        return True

    def _has_biases(self, weights: Mapping[str, torch.Tensor]) -> bool:
        """The kernel's `bias`, by which all of its linear layers have one or none."""
        norms = [name for name, _ in self._places if name.endswith("norm")]
        linears = [name for name, _ in self._places if name not in norms]
        return self._all_or_no_biases(weights, linears, always=norms)

    @staticmethod
    def _all_or_no_biases(
        weights: Mapping[str, torch.Tensor], layers: Sequence[str], always: Sequence[str]
    ) -> bool:
        biased = {key.removesuffix(".bias") for key in weights if key.endswith(".bias")}
        if biased not in ({*always}, {*always, *layers}):
            raise UnsupportedError("its layers do not have the biases of any kernel")
        return len(biased) > len(always)

    def _fits(self, x: torch.Tensor, mask: torch.Tensor | None) -> bool:
        return x.ndim >= 3 and x.shape[-3] == x.shape[-2] and broadcasts(mask, x)

    def _read_signature(self, module: nn.Module) -> None:
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
        self._names = tuple(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)
        self._takes_mask = self._has_mask(self._names)
        options = parameters[1 + self._takes_mask :]
        self._defaults = {p.name: p.default for p in options if p.default is not p.empty}

    def _recognize(self, module: nn.Module, eps: float) -> tuple[Probe, Layers]:
        """On the CPU, unless it runs only where its weights are, as some fused norms do."""
        forms = list(self.forms(module))
        likely = [form for form in _last_found.setdefault(type(module), []) if form in forms]
        dims = dict.fromkeys(form.parameters["dim"] for form in forms)
        devices = dict.fromkeys([torch.device("cpu"), next(module.parameters()).device])
        for device, dim in itertools.product(devices, dims):
            try:
                probe = Probe(module, dim, device, self._takes_mask)
            except Exception:  # any module of these shapes is tried, whatever it is
                continue
            for form in (form for form in (*likely, *forms) if form.parameters["dim"] == dim):
                layers = Layers(probe.copy, form, eps)
                further = (
                    Probe(module, dim, device, self._takes_mask, g) for g in self.further_gains
                )
                if all(self._computes(each, layers) for each in itertools.chain([probe], further)):
                    _last_found[type(module)] = [form, *(f for f in likely if f != form)]
                    return probe, layers
        raise LookalikeError(f"it does not compute what kgen's {self.family} does")

    def _computes(self, probe: Probe, layers: Layers) -> bool:
        return probe.gives(self.definition(layers._replace(module=probe.copy), probe.z, probe.mask))

    def _learn_options(self, probe: Probe, layers: Layers, bias: bool) -> None:
        """The projects' options have the same names, but not quite the same effects."""
        tried: dict[str, tuple[Any, ...]] = dict.fromkeys(self.flags, (False, True))
        tried |= dict.fromkeys(self.chunks, (None, 2))
        self._probed = tuple(name for name in tried if name in self._defaults)
        self._plans: dict[tuple[bool, ...], Plan | None] = {}
        for values in itertools.product(*(tried[name] for name in self._probed)):
            options = dict(zip(self._probed, values, strict=True))
            form = self._varied(layers.form, options)
            update = self.definition(layers._replace(form=form), probe.z, probe.mask)
            effect = probe.effect(update, **options)
            keys = {**form.parameters, **({"backward": True} if self._backward else {})}
            wanted = request(self.family, **keys, eps=layers.eps, bias=bias)
            self._plans[tuple(map(bool, values))] = effect and Plan(wanted, effect)
        update = self.definition(layers, probe.z, probe.mask)
        self._serves_training = probe.effect(update, training=True) == probe.effect(update)

    def _plan_of(self, options: Options) -> Plan | None:
        if len(options) > len(self._defaults):
            return None
        for name, value in options.items():
            if name in self.flags:
                is_known = type(value) is bool
            elif name in self.chunks:
                is_known = value is None or (isinstance(value, int) and value > 0)
            else:
                default = self._defaults[name]
                is_default = value is default or (
                    isinstance(value, _SETTING_TYPES) and value == default
                )
                is_known = is_default or name in self.back_ends
            if not is_known:
                return None
        return self._plans[tuple([bool(options[name]) for name in self._probed])]

    def _weights(self, module: nn.Module) -> dict[str, torch.Tensor]:
        taken = {
            f"{name}.{kind}": place.take(module, kind)
            for name, place in self._places
            for kind in ("weight", "bias")
        }
        return {key: tensor for key, tensor in taken.items() if tensor is not None}

    def _first_kernel_name(self, wanted: str, dtype: torch.dtype) -> str:
        """A vendored folder may hold only the kernel that float32 weights need under autocast."""
        usual = [(dtype, dtype)]
        if dtype == torch.float32:
            usual += [(x, half) for half in (torch.bfloat16, torch.float16) for x in (half, dtype)]
        for x, compute in usual:
            found = self._kernels.get(wanted, dtype=x, compute_dtype=compute)
            if not isinstance(found, str):
                return found.name
        return self._kernels.require(wanted, dtype=dtype, compute_dtype=dtype).name


def broadcasts(mask: torch.Tensor | None, x: torch.Tensor) -> bool:
    """To one value for each row of x."""
    if mask is None:
        return True
    pairs = zip(reversed(mask.shape), reversed(x.shape[:-1]), strict=False)
    # torch.compile finds no symbolic size `in` a tuple.
    return mask.ndim < x.ndim and not mask.is_complex() and all(m == 1 or m == n for m, n in pairs)


def _settings(module: nn.Module) -> list[str]:
    """Any plain attribute may bear on what a module computes."""
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, _SETTING_TYPES) or inspect.isroutine(value)
        if name not in vars(nn.Module()) and name not in ("forward", "_old_forward")
    ]
