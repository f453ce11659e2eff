"""A layer's modules on their own, which also serve under autocast and beside adapters."""

from functools import partial
from typing import Any

from ...errors import UnsupportedError
from ...ffn.dense import GatedMlp
from ...kernels import request
from ...mixers.attention import Attention
from ...norm import RMSNorm
from ...report import Patch
from ..attention import forward
from ..context import Context
from ..guard import autocast_dtype
from ..layers import Arguments
from ..swap import Declined
from .swap import TrainingSwap, computing_dtype, name_of, tensors, with_backward


class Norm(TrainingSwap):
    def __init__(self, module: Any, context: Context) -> None:
        binder, self._kernels = context.binder(module), context.kernels
        self._norm = binder.bind(RMSNorm)
        self.watch_over(module, context, binder.binding)
        self._request, dtype = request(**self._norm.entry, backward=True), module.weight.dtype
        self.kernel_name = name_of(self._kernels, self._request, dtype, "weight_dtype", "out_dtype")

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords:
            return Declined("it was called with keywords")
        (x,), weight = arguments, module.weight
        if reason := tensors(x, weight):
            return Declined(reason)
        if x.shape[-1:] != weight.shape:
            return Declined("its input has the wrong shape")
        dtypes = {"weight_dtype": weight.dtype, "out_dtype": self._norm.out_dtype(x, weight)}
        kernel = self._kernels.get(self._request, dtype=x.dtype, **dtypes)
        return self.launch(patch, kernel, "", x, weight)


class Gating(TrainingSwap):
    """An MLP's gate and up projection. `down_proj` stays a module of its own."""

    def __init__(self, module: Any, context: Context) -> None:
        binder, self._kernels = context.binder(module, ranks=1), context.kernels
        mlp = binder.part(GatedMlp)
        mlp.bind_gating(binder)
        self._gating, self.parts = mlp.gating, [path for path in binder.binding.claims if path]
        (self._request,), self._down = with_backward(binder.binding.kernels).values(), mlp.down
        self.watch_over(module, context, binder.binding)
        self.kernel_name = name_of(self._kernels, self._request, mlp.gating.linear.dtype)

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords:
            return Declined("it was called with keywords")
        dtype = computing_dtype(x := arguments[0], self._binding.tensors(module)[0])
        if isinstance(dtype, str):
            return Declined(dtype)
        if x.shape[-1:] != (self._gating.k,):
            return Declined("its input has the wrong shape")
        kernel = self._kernels.get(self._request, dtype=dtype)
        gated = self._gating(partial(self.launch, patch, kernel), module, x)
        return gated if isinstance(gated, Declined) else getattr(module, self._down)(gated)


class Rope(TrainingSwap):
    """An attention module: its projections as they are, then one kernel for its norms and RoPE."""

    def __init__(self, module: Any, context: Context) -> None:
        binder, self._kernels = context.binder(module, ranks=1), context.kernels
        self._mixer, config = binder.part(Attention), module.config
        if self._mixer.output_gate:
            raise UnsupportedError("its output has a gate, so its norms take kernels of their own")
        # By its settings, since an adapter or a shard may hide the sizes of its weights.
        heads, groups = config.num_attention_heads, module.num_key_value_groups
        self._mixer.bind_rope(binder, config.hidden_size, heads, heads // groups)
        self.parts, self._arguments = self._mixer.norms, Arguments(module)
        (self._request,) = with_backward(binder.binding.kernels).values()
        self.watch_over(module, context, binder.binding)
        dtypes = (each.dtype for each in module.parameters() if each.is_floating_point())
        dtype = next(dtypes, None) or getattr(module, self._mixer.out).dtype  # of packed layers
        self.kernel_name = name_of(self._kernels, self._request, dtype)

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (given := self._arguments.by_name(arguments, keywords)) is None:
            return Declined("it was called with unusual arguments")
        x, mixer = given.pop("hidden_states"), self._mixer
        call = tensors(x, *self._binding.tensors(module)[0]) or forward.parse(
            mixer, module, x, given
        )
        if isinstance(call, str):
            return Declined(call)
        dtype = autocast_dtype(x) or x.dtype
        if isinstance(kernel := self._kernels.get(self._request, dtype=dtype), str):
            return Declined(kernel)

        projections = [getattr(module, name)(x) for name in mixer.qkv]
        if reason := tensors(*projections):
            return Declined(reason)
        widths = mixer.widths
        if len(projections) == 1 and projections[0].shape[-1] == sum(widths):
            projections = projections[0].split(widths, -1)
        if [each.shape[-1] for each in projections] != widths:
            return Declined("its projections do not have the sizes of its config")
        heads = tuple([each.to(dtype).unflatten(2, (-1, mixer.head_dim)) for each in projections])
        mixed, weights = forward.mix(
            mixer, partial(self.launch, patch, kernel), module, heads, call
        )
        return forward.output(mixer, module, mixed), weights
