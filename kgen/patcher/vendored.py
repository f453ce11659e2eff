"""Finds each kernel in the list of a vendored folder's files."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton

from .errors import UnsupportedError
from .kernels import FREE_PARAMETERS, Found


class Kernel(NamedTuple):
    name: str
    family: str
    chosen: Mapping[str, Any]  # its parameters that differ from their defaults
    defaults: Mapping[str, Any]  # and the others

    def serves(self, family: str, wanted: Mapping[str, Any]) -> bool:
        return (
            family == self.family
            and wanted.items() <= {**self.chosen, **self.defaults}.items()
            and self.chosen.keys() <= {*wanted, *FREE_PARAMETERS}
        )


class Listed:
    def __init__(self, package: str, kernels: Sequence[Kernel]) -> None:
        _require_mended_interpreter()
        self._prefix, self._kernels = package and f"{package}.", kernels

    def find(self, family: str, **parameters: Any) -> Found:
        for kernel in self._kernels:
            if kernel.serves(family, parameters):
                module = importlib.import_module(self._prefix + kernel.name)
                return Found(kernel.name, module.run, module)
        described = ", ".join(f"{name} = {value}" for name, value in parameters.items())
        raise UnsupportedError(f"the manifest has no {family} with {described}")


def _require_mended_interpreter() -> None:
    """As Triton ships it, it cannot run some kernels, and gets bfloat16 wrong in all of them."""
    if triton.knobs.runtime.interpret:
        from triton.runtime.interpreter import InterpreterBuilder

        if InterpreterBuilder.create_fma.__module__.startswith("triton."):
            raise ValueError(
                "TRITON_INTERPRET is set, and Triton's own interpreter gets these kernels wrong. "
                "Unset it and use a GPU, or install kgen and first run "
                "`from kgen.runtime import interpreter; interpreter.mend()`"
            )
