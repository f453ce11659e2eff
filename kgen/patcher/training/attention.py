"""An attention module: its projections as they are, then one kernel for its norms and its RoPE."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import attending, probes
from ..architectures import identify
from ..guard import UnsupportedError, autocast_dtype
from ..kernels import Kernels, request
from ..plan import Layer
from ..report import Patch
from ..residual import LayerArguments
from ..swap import Declined
from . import guard, modules, plan


class Attention(guard.TrainingSwap):
    def __init__(self, module: Any, kernels: Kernels, sizes: Layer) -> None:
        self.sizes, architecture = sizes, sizes.architecture
        self.counts = (sizes.heads, sizes.kv_heads, sizes.kv_heads)
        self.parts = ("q_norm", "k_norm") if architecture.head_norms else ()
        for norm in map(module.get_submodule, self.parts):
            if identify(norm) != (architecture, "RMSNorm"):
                raise UnsupportedError("the norms of its queries and keys were replaced")
            if getattr(norm, architecture.eps_name) != sizes.eps:
                raise UnsupportedError("its norms differ in eps")
        self.watch_over(
            module, {"": ("head_dim",), **dict.fromkeys(self.parts, (architecture.eps_name,))}
        )
        self._modeling, self._arguments = (
            sys.modules[type(module).__module__],
            LayerArguments(module),
        )
        probes.require_attention(module, kernels, sizes)
        self._kernels, self._request = kernels, request(**plan.layer_kernels(sizes)["rope"])
        dtype = next(each.dtype for each in module.parameters() if each.is_floating_point())
        self.kernel_name = modules.name_of(kernels, self._request, dtype)

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        given = self._arguments.by_name(arguments, keywords)
        if given is None:
            return Declined("it was called with unusual arguments")
        x = given.pop("hidden_states")
        if reason := guard.tensors(x):
            return Declined(reason)
        dtype = autocast_dtype(x) or x.dtype
        attend = self.prepared(patch, module, x, dtype, given)
        if isinstance(attend, str):
            return Declined(attend)

        projections = [getattr(module, name)(x) for name in self.sizes.architecture.qkv]
        if reason := guard.tensors(*projections):
            return Declined(reason)
        if len(projections) == 1 and projections[0].shape[-1] == sum(self.widths):
            projections = projections[0].split(self.widths, -1)
        if [each.shape[-1] for each in projections] != self.widths:
            return Declined("its projections do not have the sizes of its config")
        heads = (each.to(dtype).unflatten(2, (-1, self.sizes.head_dim)) for each in projections)
        mixed, weights = attend(*heads)
        return module.o_proj(mixed), weights

    @property
    def widths(self) -> list[int]:
        return [count * self.sizes.head_dim for count in self.counts]

    def prepared(
        self, patch: Patch, module: Any, x: torch.Tensor, dtype: torch.dtype, given: dict[str, Any]
    ) -> Callable[..., Any] | str:
        """From the heads of q, k and v to the input of `o_proj` and any weights. Or why not."""
        angles = given.pop("position_embeddings")
        cache = next(given.pop(name) for name in attending.CACHE_NAMES if name in given)
        if not isinstance(angles, tuple):
            return "it was called with unusual arguments"
        norms = [getattr(module, name).weight for name in self.parts]
        if reason := guard.tensors(x, *angles, *norms):
            return reason
        if any(each.requires_grad for each in angles):
            return "its angles need gradients"
        if reason := attending.objection(self.sizes, x, angles, cache, module.layer_idx):
            return reason
        kernel, sizes = self._kernels.get(self._request, dtype=dtype), self.sizes
        if isinstance(kernel, str):
            return kernel

        def rope(q: torch.Tensor, k: torch.Tensor, *turn: torch.Tensor) -> Any:
            turn = tuple(each if each.dtype == dtype else each.float() for each in turn)
            return self.launch(patch, kernel, q, k, *turn, *(weight.to(dtype) for weight in norms))

        def attend(*heads: torch.Tensor) -> Any:
            return attending.attend(
                sizes, self._modeling, module, heads, rope, angles, cache, given
            )

        return attend
