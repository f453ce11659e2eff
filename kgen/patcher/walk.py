"""Goes through a model, and swaps each module that a kernel can serve."""

from torch import nn

from . import guard, kernelizing, language, layers, linears, other_norms, pairformer
from .generation import generate
from .kernels import Kernels, Source
from .pairformer import layer as pairformer_layer
from .report import Patch
from .swap import Swap
from .training.walk import Walk


def apply(
    model: nn.Module,
    source: Source,
    patch: Patch,
    training: bool = False,
    keep_logits: bool = False,
) -> Patch:
    """If anything goes wrong, the model is as it was."""
    try:
        if training:
            Walk(model, Kernels(source), patch, keep_logits).swap_modules()
        else:
            _swap_modules(model, Kernels(source), patch)
        patch.require_swaps(training)
        kernelizing.install(patch, model)
    except BaseException:
        patch.undo()
        raise
    return patch


def _swap_modules(model: nn.Module, kernels: Kernels, patch: Patch) -> None:
    # A protein model's linear layers are small and mostly float32, where cuBLAS is the better bet.
    # So they come last, once it is known whether this is one.
    modules = sorted(model.named_modules(), key=lambda pair: linears.is_linear(pair[1]))
    served, swaps, with_linears = set[nn.Module](), dict[nn.Module, Swap](), True
    for name, module in modules:
        if generate.generates(module):
            generate.install(patch, name, module, kernels)
        if module in served:
            continue
        is_triangle = pairformer.is_triangle(module)
        try:
            swap = _swap_for(module, kernels, with_linears)
            parts = [module.get_submodule(path) for path in swap.parts] if swap else []
            guard.require_unpatched(*[module, *parts] if swap else [])
        except guard.UnsupportedError as reason:
            patch.left[name] = str(reason)
            with_linears &= not is_triangle or isinstance(reason, pairformer.LookalikeError)
            continue
        with_linears &= not is_triangle
        if swap is not None:
            swap.install(patch, module)
            served.update(parts)
            swaps[module], patch.swapped[name] = swap, swap.kernel_name
        elif next(module.parameters(recurse=False), None) is not None:
            patch.left[name] = f"kgen does not patch {type(module).__name__} here"
    _swap_pairformer_layers(model, swaps, patch)


def _swap_pairformer_layers(model: nn.Module, swaps: dict[nn.Module, Swap], patch: Patch) -> None:
    """Their modules keep their own kernels, for the calls that a whole layer declines."""
    for name, module in model.named_modules():
        try:
            if swap := pairformer_layer.swap_for(module, swaps):
                guard.require_unpatched(module)
                swap.install(patch, module)
                patch.swapped[name] = swap.kernel_name
        except guard.UnsupportedError as reason:
            patch.left[name] = str(reason)


def _swap_for(module: nn.Module, kernels: Kernels, with_linears: bool) -> Swap | None:
    if type(module) is nn.LayerNorm:
        return layers.LayerNorm(module, kernels)
    if type(module) is nn.Linear or linears.is_linear(module):
        return layers.Linear(module, kernels) if with_linears else None
    if swap := language.swap_for(module, kernels):
        return swap
    if form := other_norms.form_of(module):
        return other_norms.ProbedNorm(module, kernels, form)
    return pairformer.swap_for(module, kernels)
