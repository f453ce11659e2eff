"""Finds out what a module computes: a copy with random weights runs on a few residues."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..parts import tensor as tensor_of
from ..probes import unseen

RESIDUES = 5
_MOST_PARAMETERS = 16
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-3, 1e-2  # a GPU may use TF32


class Place(NamedTuple):
    """Where a weight is: in the layer at `path`, which may hold two such one above the other."""

    path: str
    half: int | None = None

    def take(self, module: Any, kind: str) -> Any:
        for step in self.path.split("."):
            module = module._modules[step]  # sooner than by `getattr`
        tensor = tensor_of(module, kind)
        return tensor if tensor is None or self.half is None else tensor.chunk(2)[self.half]


class Form(NamedTuple):
    """One thing that a module may compute."""

    places: Mapping[str, Place]  # by the kernel's name for each layer
    parameters: Mapping[str, Any]  # of the kernel, but for eps, bias and the dtypes


class Effect(NamedTuple):
    adds: bool  # it returns its input plus the update
    in_place: bool  # it returns its input, overwritten
    # The result is in the dtype of its products, unless it is promoted with that of:
    like_input: bool = False
    like_mask: bool = False


def layers_of(module: nn.Module) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    """The shapes of its norms and of its linear layers, or none if it holds anything else."""
    named = dict(itertools.islice(module.named_parameters(), _MOST_PARAMETERS + 1))
    weights = {
        n.removesuffix(".weight"): p.shape for n, p in named.items() if n.endswith(".weight")
    }
    norms = {path: shape[0] for path, shape in weights.items() if len(shape) == 1}
    linears = {path: tuple(shape) for path, shape in weights.items() if len(shape) == 2}
    known = {f"{path}.{kind}" for path in (*norms, *linears) for kind in ("weight", "bias")}
    is_plain = len(named) <= _MOST_PARAMETERS and named.keys() <= known
    return (norms, linears) if is_plain and next(module.buffers(), None) is None else ({}, {})


class Layers(NamedTuple):
    """A module's weights in the roles of one form."""

    module: nn.Module
    form: Form
    eps: float

    def norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        weight, bias = self._weights(name)
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.eps)

    def linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return F.linear(x, *self._weights(name))

    def _weights(self, name: str) -> list[Any]:
        return [self.form.places[name].take(self.module, kind) for kind in ("weight", "bias")]


class Probe:
    def __init__(
        self, module: nn.Module, dim: int, device: torch.device, takes_mask: bool, gain: float = 1.0
    ) -> None:
        """`gain` is the size of the norms' weights."""
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> torch.Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return values.to(device)

        weights = {
            id(p): nn.Parameter(random(*p.shape) * (p.shape[-1] ** -0.5 if p.ndim == 2 else gain))
            for p in module.parameters()
        }
        self.copy = without_hooks(module, weights)
        # Offset, and from tiny to large, so that each norm's mean and eps show.
        scales = torch.logspace(-3, 1.5, RESIDUES, dtype=torch.float32, device=device)
        self.z = (random(1, RESIDUES, RESIDUES, dim) + 1) * scales[:, None]
        self.mask = None
        if takes_mask:
            self.mask = torch.tensor(_MASK, dtype=torch.float32, device=device)[None]
        self._tolerance = _CPU_TOLERANCE if device.type == "cpu" else _GPU_TOLERANCE
        self._result = self._call(self.z.clone(), self.mask, training=False)

    def gives(self, update: torch.Tensor) -> bool:
        """Whether a plain call returns this, or its input plus this."""
        return self._adds(self._result, update) is not None

    def effect(self, update: torch.Tensor, training: bool = False, **options: Any) -> Effect | None:
        """What a call with these options does with the update, if it is one of the usual things."""
        z = self.z.clone()
        try:
            result = self._call(z, self.mask, training, **options)
        except Exception:  # the module refuses these options
            return None
        adds, in_place = self._adds(result, update), result is z
        if adds is None or not (in_place or torch.equal(z, self.z)):
            return None
        if adds or in_place:
            return Effect(adds, in_place, like_input=True)
        like_input = self._is_wide(torch.bfloat16, options)
        like_mask = not like_input and self._is_wide(torch.float32, options)
        return Effect(adds, in_place, like_input, like_mask)

    def _is_wide(self, mask_dtype: torch.dtype, options: Mapping[str, Any]) -> bool:
        """Whether a float32 input gives a float32 result even under autocast."""
        mask = None if self.mask is None else self.mask.to(mask_dtype)
        with contextlib.suppress(Exception), torch.autocast(self.z.device.type, torch.bfloat16):
            return bool(self._call(self.z.clone(), mask, False, **options).dtype == torch.float32)
        return False

    def _call(self, z: torch.Tensor, mask: Any, training: bool, **options: Any) -> Any:
        with (
            torch.random.fork_rng([z.device] if z.is_cuda else []),
            warnings.catch_warnings(action="ignore"),
        ):
            inputs = [z] if mask is None else [z, mask]
            return type(self.copy).forward(self.copy.train(training), *inputs, **options)

    def _adds(self, result: Any, update: torch.Tensor) -> bool | None:
        if isinstance(result, torch.Tensor) and result.shape == update.shape:
            for adds in (False, True):
                errors = (result - adds * self.z - update).norm(dim=-1)
                if errors.max() < self._tolerance * update.norm(dim=-1).mean():
                    return adds
        return None


# With fractions, lines that are wholly masked, and sums so tiny that a norm's eps shows.
_MASK = (
    (1, 0, 1, 1, 0),
    (1, 1, 0.25, 1, 0),
    (0, 1, 1, 1, 0),
    (0.003, 0.003, 0, 0.003, 0),
    (0, 0, 0, 0, 0),
)


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Without gradients or the caller's autocast."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def without_hooks(module: nn.Module, weights: Mapping[int, nn.Parameter]) -> Any:
    """A copy of the module and its children that has these weights, and that nobody watches."""
    twin = copy.copy(module)
    for name in ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl"):
        vars(twin).pop(name, None)
    vars(twin).update(
        _forward_hooks={},
        _forward_pre_hooks={},
        _parameters={name: weights.get(id(p)) for name, p in module._parameters.items()},
        _modules={
            n: None if m is None else without_hooks(m, weights) for n, m in module._modules.items()
        },
    )
    return unseen(twin)
