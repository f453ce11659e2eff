"""The RMSNorms of architectures that have no description, known by what they compute."""

import contextlib
import inspect
from typing import Any

import torch
from torch import nn

from .kernels import Kernels, request
from .layers import OneInputNorm
from .probes import comparison, norm

_SETTING_TYPES = (bool, int, float, str, tuple, type(None))
_FORMS: tuple[dict[str, Any], ...] = ({}, {"rounding": "llama"}, {"weight_offset": 1})


class ProbedNorm(OneInputNorm):
    def __init__(self, module: Any, kernels: Kernels, form: dict[str, Any]) -> None:
        own = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        settings = [
            n for n, value in own.items() if type(value) in _SETTING_TYPES and n != "training"
        ]
        super().__init__(module, kernels, request("rmsnorm", **form), *settings)

    def _out_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype | None:
        """What it makes of mixed dtypes, or under autocast, was not probed."""
        is_plain = x.dtype == weight.dtype and not torch.is_autocast_enabled(x.device.type)
        return x.dtype if is_plain else None


def form_of(module: Any) -> dict[str, Any] | None:
    """The parameters of the rmsnorm that gives this module's results, if one does."""
    kind, eps = type(module), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (
        (kind is nn.RMSNorm or kind.__module__.startswith("transformers.models."))
        and kind.__name__.endswith("Norm")
        and [(name, p.ndim) for name, p in module.named_parameters()] == [("weight", 1)]
        and not (module._modules or module._buffers)
        and len(inspect.signature(kind.forward).parameters) == 2
        and isinstance(eps, float)
    ):
        return None
    with (
        comparison.unobserved(),
        contextlib.suppress(RuntimeError, ValueError, TypeError, IndexError),
    ):
        for form in _FORMS:
            if norm.computes(module, eps, form):
                return {"hidden_size": len(module.weight), "eps": eps, **form}
    return None
