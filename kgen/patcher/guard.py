"""May this call take a kernel? Only if all about it is known to be safe.

Each test gives the reason why not, or None. All of them can be traced by torch.compile.
"""

import functools
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
import triton
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext

from .tracing import untraced

_INTERPRETED: bool = triton.knobs.runtime.interpret
_PLAIN_TYPES = (torch.Tensor, nn.Parameter)
_EXPORTED_TYPES = (*_PLAIN_TYPES, FakeTensor, FunctionalTensor)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_NOT_PART_OF_A_CALL = ("__init__", "extra_repr", "reset_parameters")
# Of the hundreds that a whole model of transformers has, those that our loop stands for.
_MODEL_METHODS = (
    "forward",
    "prepare_inputs_for_generation",
    "_sample",
    "_update_model_kwargs_for_generation",
)


class UnsupportedError(Exception):
    """Why a module is left as it is."""


class Transparent:
    """The base of instance forwards that are known to give what the class's own gives."""

    __slots__ = ()


def context() -> str | None:
    """Whatever watches or transforms torch's operations would miss those that a kernel replaces."""
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return "a global hook is registered"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    if torch._C._are_functorch_transforms_active():
        return "a transform like vmap is active"
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return None  # these record each kernel as one operator
    if torch._C._is_tracing():
        return "torch.jit is tracing"
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode, like that of make_fx, is active"
    for level in range(torch._C._len_torch_function_stack()):
        if type(torch._C._get_function_stack_at(level)) is not DeviceContext:
            return "a torch function mode is active"
    return None


def tensors(first: Any, *others: Any) -> str | None:
    """They must be plain, dense, on one device that runs kernels, and need no gradients."""
    known = _EXPORTED_TYPES if torch.compiler.is_compiling() else _PLAIN_TYPES
    device, differentiates = getattr(first, "device", None), torch.is_grad_enabled()
    for tensor in (first, *others):
        if type(tensor) not in known:
            return f"an argument or weight is a {type(tensor).__name__}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "a tensor is sparse or nested"
        if tensor.device != device:
            return "its tensors are on different devices"
        if differentiates and tensor.requires_grad:
            return "gradients are needed"
    return (
        None
        if runs_kernels(first)
        else f"its tensors are on {first.device.type}, which it cannot use"
    )


def dtypes(*values: torch.Tensor) -> str | None:
    for tensor in values:
        if tensor.dtype not in _DTYPES:
            return f"a tensor is {tensor.dtype}"
    return None


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def runs_kernels(tensor: torch.Tensor) -> bool:
    return _is_recent(tensor.device.index) if tensor.is_cuda else tensor.is_cpu and _INTERPRETED


@untraced
def _is_recent(gpu: int) -> bool:
    return _capability(gpu) >= (8, 0)


def has_fp8_cores(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and _has_fp8_cores(tensor.device.index)


@untraced
def _has_fp8_cores(gpu: int) -> bool:
    return torch.version.hip is None and _capability(gpu) >= (8, 9)


_capability = functools.cache(torch.cuda.get_device_capability)


class Watch:
    """A module as it was when its kernel was chosen, to tell later whether it still is.

    `settings` names the attributes that matter, by the path of the module that has them, with ""
    for the module itself. The kernel does the work of the others, so they are never called.
    It also does that of transformers' hooks and wrappers that are named in `replaced`.
    """

    def __init__(
        self, module: nn.Module, settings: Mapping[str, Sequence[str]], replaced: Sequence[str] = ()
    ) -> None:
        self._parts, self._replaced = [], replaced
        for path, names in settings.items():
            part = module.get_submodule(path)
            values = tuple((name, getattr(part, name)) for name in names)
            shapes = tuple(
                (name, getattr(p, "shape", None)) for name, p in part._parameters.items()
            )
            steps = tuple(path.split(".")) if path else ()
            self._parts.append((steps, type(part), _methods(type(part)), values, shapes))
        if reason := self.change(module):
            raise UnsupportedError(reason)

    def change(self, module: nn.Module) -> str | None:
        for steps, kind, methods, values, shapes in self._parts:
            part: Any = module
            for step in steps:
                part = part._modules.get(step) if part is not None else None
            if type(part) is not kind:
                return "a module was replaced"
            state = part.__dict__
            for name, method in methods:
                if getattr(kind, name) is not method:
                    return f"{kind.__name__}.{name} was replaced"
                if name != "forward" and name in state:
                    return f"a module's {name} was replaced"
            for name, value in values:
                if getattr(part, name) != value:
                    return f"{name} was changed"
            for name, shape in shapes:
                if getattr(parameter(part, name), "shape", None) != shape:
                    return f"{name} was added, removed or resized"
            if steps and (reason := watchers(part, self._replaced)):
                return reason
        return None


class Functions:
    """Functions of one of transformers' modules, whose work a kernel does."""

    def __init__(self, owner: ModuleType, names: Sequence[str]) -> None:
        self._owner, self._functions = owner, tuple((n, getattr(owner, n)) for n in names)
        for name, function in self._functions:
            home = getattr(function, "__globals__", {}).get("__name__", function.__module__)
            if home != owner.__name__ and not home.startswith("kernels."):
                raise UnsupportedError(f"{name} was replaced")

    def change(self) -> str | None:
        for name, function in self._functions:
            if getattr(self._owner, name) is not function:
                return f"{name} was replaced"
        return None


def parameter(module: nn.Module, name: str) -> Any:
    """A module finds its own parameters only after a failed search, which takes a microsecond."""
    found = module._parameters
    return found[name] if name in found else getattr(module, name, None)


def _methods(kind: type) -> tuple[tuple[str, Any], ...]:
    if hasattr(kind, "base_model_prefix"):
        return tuple((name, getattr(kind, name)) for name in _MODEL_METHODS if hasattr(kind, name))
    owners = kind.__mro__[: kind.__mro__.index(nn.Module)]
    names = {n for owner in owners for n, value in vars(owner).items() if inspect.isfunction(value)}
    called = sorted((names | {"forward"}).difference(_NOT_PART_OF_A_CALL))
    return tuple((name, getattr(kind, name)) for name in called)


def watchers(module: Any, replaced: Sequence[str] = ()) -> str | None:
    """Who would notice that a module is not called."""
    if module._forward_hooks or module._forward_pre_hooks:
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if torch.compiler.is_compiling() or not (_is_named(hook, replaced) or _is_idle(hook)):
                return "a hook is on a module that is fused away"
    if "forward" not in module.__dict__ or isinstance(module.__dict__["forward"], Transparent):
        return None
    slot = forward_slot(module)
    forward = module.__dict__[slot]
    if not (
        isinstance(forward, Transparent) or _is_own(module, forward) or _is_named(forward, replaced)
    ):
        return "a module that is fused away has another forward"
    if slot != "forward" and not _only_moves_inputs(module._hf_hook):
        return "accelerate offloads a module that is fused away"
    return None


def backward_hooks(*fused: Any) -> str | None:
    if every_module._global_backward_hooks or every_module._global_backward_pre_hooks:
        return "a global hook is registered"
    has_any = any(module._backward_hooks or module._backward_pre_hooks for module in fused)
    return "a backward hook is on a module that is fused away" if has_any else None


def _is_named(function: Any, names: Sequence[str]) -> bool:
    is_plain = bool(names) and inspect.isfunction(function)
    return (
        is_plain and function.__name__ in names and function.__module__.startswith("transformers.")
    )


def _is_idle(hook: Any) -> bool:
    """Once asked for hidden states or attentions, transformers leaves its hooks for both on."""
    if not _is_named(hook, ("output_capturing_hook",)):
        return False
    key = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
    return key not in (hook.__globals__["_active_collector"].get() or ())


def forward_slot(module: nn.Module) -> str:
    """The attribute that does a module's work. accelerate's hooks wrap the one that they found."""
    forward = module.__dict__.get("forward")
    wrapper = forward.func if isinstance(forward, functools.partial) else None
    return "_old_forward" if getattr(wrapper, "__module__", "") == "accelerate.hooks" else "forward"


def _is_own(module: nn.Module, forward: Any) -> bool:
    is_bound = getattr(forward, "__self__", None) is module
    return is_bound and forward.__func__ is type(module).forward


def _only_moves_inputs(hook: Any) -> bool:
    """To the device of the weights, where a kernel needs them to be anyway."""
    is_aligning = type(hook) is sys.modules["accelerate.hooks"].AlignDevicesHook
    return is_aligning and not (hook.offload or hook.io_same_device)


def require_stock(*modules: nn.Module) -> None:
    """Their classes' code must be their package's own. A replacement can copy all but that."""
    for module in modules:
        for name, method in _methods(type(module)):
            owner = next(each for each in type(module).__mro__ if name in vars(each))
            if not _is_stock(method, owner, name):
                raise UnsupportedError(f"{owner.__name__}.{name} was replaced")


def _is_stock(method: Any, owner: type, name: str) -> bool:
    """Its package may decorate it, and transformers also lets Hugging Face's `kernels` do so."""
    if not inspect.isfunction(method):
        return False
    if method is every_module._forward_unimplemented:  # a module that only holds weights
        return True
    if name == "_apply_gate":  # a decorator gives this to transformers' experts
        return _is_named(method, ("_default_apply_gate",))
    if method.__code__.co_qualname == f"{owner.__qualname__}.{name}":
        return bool(method.__globals__["__name__"] == owner.__module__)
    decorator, package = (
        m.partition(".")[0] for m in (method.__globals__["__name__"], owner.__module__)
    )
    is_trusted = decorator == package or (decorator, package) == ("kernels", "transformers")
    return is_trusted and _is_stock(getattr(method, "__wrapped__", None), owner, name)


def require_unpatched(*modules: nn.Module) -> None:
    for module in modules:
        forward = module.__dict__.get(forward_slot(module))
        if forward is not None and not _is_own(module, forward):
            raise UnsupportedError("its forward has been replaced already")


def require_plain(parameters: Iterable[torch.Tensor], offloaded: bool = False) -> None:
    """Weights that are `offloaded` come to their device only for a call."""
    for parameter in parameters:
        if type(parameter) not in _PLAIN_TYPES:
            raise UnsupportedError(f"its weights are of type {type(parameter).__name__}")
        if not (runs_kernels(parameter) or (offloaded and parameter.is_meta)):
            older = ", which is older than sm_80" * parameter.is_cuda
            raise UnsupportedError(f"its weights are on {parameter.device}{older}")
