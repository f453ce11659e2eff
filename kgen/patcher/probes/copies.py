"""Small copies of a model's modules, which share no weight and no hook with them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import guard

HIDDEN, INTERMEDIATE, VOCABULARY = 8, 12, 11
BATCH, TOKENS = 2, 3
_SIZES = {
    **dict.fromkeys(("hidden_size", "hidden_dim"), HIDDEN),
    **dict.fromkeys(("intermediate_size", "intermediate_dim"), INTERMEDIATE),
    "vocab_size": VOCABULARY,
}
# The guard looks at these in each call.
_OFF = {"gradient_checkpointing": False, "jitter_noise": 0.0, "clip_qkv": None}
_WRAPPERS = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float64)


def rows(gain: float = 1.0) -> torch.Tensor:
    """As `[BATCH, TOKENS, HIDDEN]`."""
    return random(BATCH, TOKENS, HIDDEN) * gain


class Config:
    """A config with some other values."""

    def __init__(self, config: Any, **values: Any) -> None:
        self._config = config
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


class Linear(nn.Module):
    """In the place of a projection, whether that is plain, packed, sharded or adapted."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.weight = random(outputs, inputs) * inputs**-0.5
        self.bias = random(outputs) * 1e-3 if bias else None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = input.double() @ self.weight.T
        return product if self.bias is None else product + self.bias


class Marker(nn.Module):
    """In the place of a module that has a probe of its own. No two compute the same."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = random(1)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states * self.weight + (hidden_states + self.weight).sin()


def small(
    module: Any,
    children: Mapping[str, Any] | None = None,
    weights: Mapping[str, torch.Tensor] | None = None,
    **settings: Any,
) -> Any:
    """Any other child is a Marker. Any other tensor is random, since a new one may start neutral.

    `settings` go into its config.
    """
    twin: Any = object.__new__(type(module))
    nn.Module.__init__(twin)
    state, values = vars(twin), _SIZES | _OFF
    for name, value in vars(module).items():
        is_patch = isinstance(getattr(value, "__self__", value), guard.Transparent)
        if not (is_patch or name in _OF_ANY_MODULE or name in _WRAPPERS):
            state[name] = values.get(name, value)
    if "_kernel_funcs" in state:  # those from the hub run only on a GPU
        state["_kernel_funcs"] = {name: type(f)() for name, f in module._kernel_funcs.items()}
    if "config" in state:
        state["config"] = Config(module.config, **values | settings)
    for name in (*module._parameters, *module._buffers):
        if weights and name in weights:
            twin._parameters[name] = weights[name]
        else:
            tensor = getattr(module, name)
            twin._parameters[name] = None if tensor is None else random(*tensor.shape)
    others = {name: None if child is None else Marker() for name, child in module._modules.items()}
    twin._modules.update(others, **children or {})
    return in_mode(twin, training=False)


def in_mode(twin: Any, training: bool) -> Any:
    """A model's own `train` may fetch kernels from the hub."""
    for module in twin.modules():
        module.training = training
    return twin
