"""One call and its backward pass, on a generated module or on the reference."""

from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kgen.kit import tensors as kinds
from kgen.kit.compare import leaves, named_leaves
from kgen.kit.derived.recipe import Recipe
from kgen.kit.derived.subject import Subject, changed_sizes, resized
from kgen.kit.harness import Implementation
from kgen.kit.tensors import Tensors


class Differentiation:
    """A recipe's tables may also name the incoming gradients, as `grad_RESULT`."""

    def __init__(
        self,
        subject: Subject,
        recipe: Recipe,
        implementation: Implementation,
        tensors: Tensors,
        wanted: Collection[str] | None = None,
        convert: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach,
    ) -> None:
        """`wanted` names the inputs that require a gradient, by default all that may.

        `convert` is applied to those that are not in a group.
        """
        signature, arguments = recipe.signature, recipe.arguments(tensors)
        self.inputs: dict[str, torch.Tensor] = {}
        for name in filter(signature.has_gradient, signature.arguments):
            own = convert if name in signature.tensors else torch.Tensor.detach
            arguments[name] = tree_map_only(torch.Tensor, own, arguments[name])
            self.inputs |= named_leaves(arguments[name], name)
        if wanted is not None:
            self.inputs = {name: self.inputs[name] for name in wanted}
        for tensor in self.inputs.values():
            tensor.requires_grad_()
        if signature.out in arguments:  # it joins the graph, but the verifier's own tensor must not
            arguments[str(signature.out)] = arguments[str(signature.out)].detach()
        self.arguments = arguments
        self.call = subject.call(implementation, recipe, tensors, arguments)
        sizes = changed_sizes(recipe) if isinstance(implementation, ModuleType) else {}
        self._grad = resized(implementation, sizes)(torch.autograd.grad)
        self.incoming = [_incoming(recipe, tensors, name) for name in signature.results]

    def forward(self) -> list[torch.Tensor]:
        with torch.enable_grad():
            return leaves(self.call())

    def backward(
        self, results: Sequence[torch.Tensor], used: Collection[int] | None = None, **options: bool
    ) -> dict[str, torch.Tensor]:
        """From the results at the places `used`, or else from all. Unreached inputs get zeros."""
        places = [i for i, each in enumerate(results) if each.requires_grad]
        places = [i for i in places if used is None or i in used]
        outputs, incoming = ([each[i] for i in places] for each in (results, self.incoming))
        found = self._grad(
            outputs, list(self.inputs.values()), incoming, allow_unused=True, **options
        )
        return {
            name: torch.zeros_like(tensor) if gradient is None else gradient
            for (name, tensor), gradient in zip(self.inputs.items(), found, strict=True)
        }

    def both(self, used: Collection[int] | None = None) -> Mapping[str, Any]:
        results = self.forward()
        gradients = {f"grad {name}": g for name, g in self.backward(results, used).items()}
        return {"forward": [result.detach() for result in results], **gradients}


def _incoming(recipe: Recipe, tensors: Tensors, result: str) -> torch.Tensor:
    name, declared = f"grad_{result}", recipe.signature.results[result]
    shape, layout = declared.shape(recipe.lengths), recipe.layouts.get(name, kinds.contiguous)
    layout = layout if shape else kinds.contiguous
    made = tensors.input(name, shape, declared.dtypes[0], recipe.values.get(name), layout)
    return torch._neg_view(made) if recipe.negated else made
