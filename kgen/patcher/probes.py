"""Small copies of modules, to find out whether they compute what the kernels do.

A vendored folder may be years older than the transformers that it meets. So each kind of part runs
once, on the CPU and with random weights, beside its formula in torch. The model is only read.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

HIDDEN, INTERMEDIATE, VOCABULARY = 8, 12, 11
BATCH, TOKENS = 2, 3
_VALUES = {
    **dict.fromkeys(("hidden_size", "hidden_dim"), HIDDEN),
    **dict.fromkeys(("intermediate_size", "intermediate_dim"), INTERMEDIATE),
    "vocab_size": VOCABULARY,
    # The guard looks at these in each call.
    "gradient_checkpointing": False,
    "jitter_noise": 0.0,
    "clip_qkv": None,
}
_NOT_COPIED = frozenset((*vars(nn.Module()), "_old_forward", "_hf_hook", "_compiled_call_impl"))
_TOLERANCE = 1e-4  # the copies are float64, but transformers does some steps in float32
_lock, _generator = threading.Lock(), torch.Generator("cpu")


class MismatchError(Exception):
    """What differs."""


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=_generator, dtype=torch.float64)


class Linear(nn.Module):
    """In the place of a projection, whether that is plain, packed, sharded or adapted."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        unseen(self)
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
        unseen(self)
        self.weight = random(1)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states * self.weight + (hidden_states + self.weight).sin()


class _Config:
    def __init__(self, config: Any, values: Mapping[str, Any]) -> None:
        vars(self).update(values, _config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def small(module: Any, /, **given: Any) -> Any:
    """A copy without hooks, and with the given children, tensors and settings.

    Any other child is a Marker. Any other tensor is random, since a new one may start neutral.
    """
    twin: Any = object.__new__(type(module))
    nn.Module.__init__(twin)
    state, values = vars(twin), _VALUES | given
    for name, value in vars(module).items():
        if name not in _NOT_COPIED and not callable(getattr(type(module), name, None)):
            state[name] = values.get(name, value)
    if "_kernel_funcs" in state:  # those from the hub run only on a GPU
        state["_kernel_funcs"] = {n: unseen(type(f)()) for n, f in module._kernel_funcs.items()}
    if "config" in state and "config" not in given:
        state["config"] = _Config(module.config, values)
    for kind in ("_parameters", "_buffers"):
        for name, own in vars(module)[kind].items():
            is_drawn = own is not None and name not in given
            state[kind][name] = random(*own.shape) if is_drawn else given.get(name)
    for name, child in module._modules.items():
        twin._modules[name] = given.get(name, None if child is None else Marker())
    twin.training = False
    return unseen(twin)


def trials(twin: nn.Module) -> Iterator[tuple[torch.Tensor, float]]:
    """Inputs with their gains. A clamp shows only on large values, and an eps on small ones."""
    for gain, training in ((1.0, False), (1.0, True), (1e-3, False), (100.0, False)):
        for module in twin.modules():  # a model's own `train` may fetch kernels from the hub
            module.training = training
        yield random(BATCH, TOKENS, HIDDEN) * gain, gain


def compare(twin: nn.Module, formula: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """On inputs of `[BATCH, TOKENS, HIDDEN]`."""
    for x, _ in trials(twin):
        require_close("its result", twin(x.clone()), formula(x))


def require_close(what: str, got: Any, expected: torch.Tensor) -> None:
    """Each row is held to its own size."""
    if not isinstance(got, torch.Tensor) or got.shape != expected.shape:
        raise MismatchError(f"{what} has another form")
    if not ((got - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1) + 1e-20).all():
        raise MismatchError(f"{what} differs")


def mismatch(probe: Callable[[], None]) -> str | None:
    """Without gradients, autocast or modes. It changes nothing that another thread could see."""
    try:
        with (
            _lock,
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            _generator.manual_seed(0)
            probe()
    except MismatchError as difference:
        return str(difference)
    except Exception as error:  # such as from a forward that has other arguments by now
        return f"a probe of it raised {type(error).__name__}: {error}"
    return None


def unseen(module: Any) -> Any:
    """Its calls then go straight to its forward, and past any global hook."""
    weak = weakref.proxy(module)  # in a cycle, a copy would keep its original's weights alive
    vars(module)["_call_impl"] = lambda *given, **named: weak.forward(*given, **named)
    return module
