"""The properties of a backward pass. Each check expects the bits of an ordinary one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from kgen.kit.compare import MismatchError, expect_same_bits
from kgen.kit.derived.differentiation import Differentiation
from kgen.kit.derived.subject import Subject
from kgen.kit.dtypes import DType
from kgen.kit.harness import Implementation, Promise, Reach
from kgen.kit.refusals import expect_refusal
from kgen.kit.signature import Prepared, Signature
from kgen.kit.tensors import Tensors, torch_dtype

Make = Callable[..., Differentiation]


class GradientProperties:
    def __init__(self, subject: Subject, signature: Signature) -> None:
        self._subject, self._signature = subject, signature
        self._recipe = subject.recipe(3, signature)

    def all(self) -> Iterator[Promise]:
        yield self._property("nothing saved or incoming is overwritten", self._twice)
        yield self._property("a second derivative is refused", self._second_derivative)
        yield self._property("a result may go without one", self._undefined)
        yield self._property("the same under checkpointing", self._checkpointed)
        yield self._property("the same as operators", self._as_operators)
        yield self._property("the same under autocast", self._under_autocast)
        yield self._property("the same under torch.compile", self._compiled, Reach.THOROUGH)
        if any(isinstance(argument, Prepared) for argument in self._signature.arguments.values()):
            yield Promise(self._named("converted weights are refused"), self._prepared)

    def _property(
        self, name: str, check: Callable[[Make], None], reach: Reach = Reach.ANYWHERE
    ) -> Promise:
        def run(module: Implementation, tensors: Tensors) -> None:
            check(partial(Differentiation, self._subject, self._recipe, module, tensors))

        return Promise(self._named(name), run, reach)

    def _named(self, name: str) -> str:
        is_main = self._signature is self._subject.signatures[0]
        return f"{self._signature.name}: " * (not is_main) + f"gradients: {name}"

    def _twice(self, make: Make) -> None:
        passes, saved = make(), []

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            results = passes.forward()
        watched = {"saved": saved, "incoming": passes.incoming, "results": results}
        before = {name: [each.detach().clone() for each in watched[name]] for name in watched}
        first = passes.backward(results, retain_graph=True)
        first = {name: gradient.clone() for name, gradient in first.items()}
        expect_same_bits(watched, before, "after a backward pass")
        expect_same_bits(passes.backward(results), first, "a second backward pass")

    def _second_derivative(self, make: Make) -> None:
        passes = make()
        try:
            passes.backward(passes.forward(), create_graph=True)
        except RuntimeError as error:
            if "second derivative" not in str(error):
                raise
        else:
            raise MismatchError("create_graph=True was accepted")

    def _undefined(self, make: Make) -> None:
        passes = make()
        with torch.enable_grad():
            results = [_GivesNoGradient.apply(result) for result in passes.forward()]
        found = passes.backward(results)
        expect_same_bits(found, [torch.zeros_like(each) for each in found.values()], "from none")

    def _checkpointed(self, make: Make) -> None:
        passes = make()
        expected = passes.both()
        passes.call = partial(checkpoint, passes.call, use_reentrant=False)
        expect_same_bits(passes.both(), expected, "checkpointed")

    def _as_operators(self, make: Make) -> None:
        passes = make()
        expected = passes.both()
        with _Tracing():
            got = passes.both()
        expect_same_bits(got, expected, "as operators")

    def _under_autocast(self, make: Make) -> None:
        """float32 stays so, and stands in for autocast's own dtype, with float32 gradients."""
        signature, passes = self._signature, make()
        expected, kind = passes.both(), passes.incoming[0].device.type
        declared = [t.dtypes for n, t in signature.tensors.items() if signature.has_gradient(n)]
        narrow = [dtypes[0] for dtypes in declared if DType.FLOAT32 not in dtypes]
        dtype = torch_dtype(narrow[0] if narrow else DType.BFLOAT16)

        def widened(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().float() if narrow and tensor.dtype == dtype else tensor.detach()

        passes = make(convert=widened)
        with torch.autocast(kind, dtype):
            got = passes.both()
        wide = {
            f"grad {n}": expected[f"grad {n}"].to(each.dtype) for n, each in passes.inputs.items()
        }
        expect_same_bits(got, {**expected, **wide}, "under autocast")

    def _compiled(self, make: Make) -> None:
        torch.compiler.reset()
        passes = make()
        call, compiled = passes.call, torch.compile(lambda f: f(), fullgraph=True, dynamic=True)
        passes.call = partial(compiled, call)
        expect_same_bits(passes.both(), make().both(), "compiled")

    def _prepared(self, module: Implementation, tensors: Tensors) -> None:
        arguments = Differentiation(self._subject, self._recipe, module, tensors).arguments
        for name, argument in self._signature.arguments.items():
            if isinstance(argument, Prepared):
                with torch.no_grad():
                    made = getattr(module, argument.by.name)(arguments[name])
                with torch.enable_grad():
                    function = getattr(module, self._signature.name)
                    expect_refusal(name, function, arguments | {name: made})


class _Tracing(TorchDispatchMode):
    """It changes nothing, but a call under it takes the path that a compiler would see."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _GivesNoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        return None
