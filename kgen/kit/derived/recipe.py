"""One call's arguments: their sizes, values, layouts and forms."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from kgen.kit import tensors as kinds
from kgen.kit.dtypes import ElementType, Storage, values_per_element
from kgen.kit.signature import Group, Lengths, Scalar, Signature, Tensor, unprepared
from kgen.kit.tensors import Layout, Tensors, Values


@dataclass(frozen=True)
class Recipe:
    """Its tables go by an argument's name, or for a tensor in a group by that or by its key."""

    signature: Signature
    lengths: Lengths
    values: Mapping[str, Values] = field(default_factory=dict)
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # `out` is passed if it has one
    dtypes: Mapping[str, ElementType | None] = field(default_factory=dict)  # None passes None
    alternatives: Mapping[str, int] = field(default_factory=dict)  # among a tensor's shapes
    scalars: Mapping[str, Any] = field(default_factory=dict)
    parts: tuple[int, ...] = ()  # the lengths to cut every tensor that may come in parts into
    negated: bool = False  # pass what is only read as views with torch's negative bit
    prepared: bool = False  # pass what another entry point made of an argument

    def but(self, **changes: Any) -> Self:
        """A table is merged into the one that it had."""
        merged: dict[str, Any] = {
            name: {**getattr(self, name), **value} if isinstance(value, Mapping) else value
            for name, value in changes.items()
        }
        return replace(self, **merged)

    def arguments(self, tensors: Tensors) -> dict[str, Any]:
        """By name, in the order that the entry point takes them."""
        signature, arguments = self.signature, dict[str, Any]()
        for name, given in signature.arguments.items():
            argument = unprepared(given)
            if isinstance(argument, Tensor):
                arguments[name] = self._tensor(tensors, name, argument)
            elif isinstance(argument, Group):
                dtype = self.dtypes.get(name) or argument.dtypes[0]
                arguments[name] = {
                    key: self._read(tensors, key, name, shape, dtype, kinds.normal())
                    for key, shape in argument.shapes.items()
                }
            elif isinstance(argument, Scalar) and (
                argument.default is None or name in self.scalars
            ):
                number = self.scalars.get(name, argument.example)
                arguments[name] = None if number is None else argument.type(number)
        if (out := signature.out) and out in self.layouts:
            result = signature.results[out]
            shape = result.shape(self.lengths)
            arguments[out] = tensors.output(out, shape, result.dtypes[0], self.layouts[out])
        return arguments

    def _tensor(self, tensors: Tensors, name: str, tensor: Tensor) -> Any:
        dtype = self.dtypes.get(name, tensor.dtypes[0])
        if dtype is None:
            return None
        shape = tensor.shape(self.lengths, self.alternatives.get(name, 0))
        usual = self._usual_values(tensor, dtype)
        if tensor.is_written:
            layout = self.layouts.get(name, kinds.contiguous)
            return tensors.input(name, shape, dtype, self.values.get(name, usual), layout, True)
        if tensor.parts > 1 and self.parts:
            return tuple(
                self._read(tensors, f"{name}[{index}]", name, (length, *shape[1:]), dtype, usual)
                for index, length in enumerate(self.parts)
            )
        return self._read(tensors, name, name, shape, dtype, usual)

    def _read(
        self,
        tensors: Tensors,
        key: str,
        name: str,
        shape: tuple[int, ...],
        dtype: ElementType,
        usual: Values,
    ) -> torch.Tensor:
        values = self.values.get(key) or self.values.get(name, usual)
        layout = self.layouts.get(key) or self.layouts.get(name, kinds.contiguous)
        if self.negated and dtype in (Storage.INT32, Storage.INT64):
            # An index must keep its value, so it is the memory that holds the opposite.
            made = tensors.input(key, shape, dtype, lambda *given: -values(*given), layout)
            return torch._neg_view(made)
        made = tensors.input(key, shape, dtype, values, layout)
        can_negate = kinds.torch_dtype(dtype) in (torch.bfloat16, torch.float16, torch.float32)
        return torch._neg_view(made) if self.negated and can_negate else made

    def _usual_values(self, tensor: Tensor, dtype: ElementType) -> Values:
        if tensor.indexes:
            end = self.lengths[tensor.indexes]
            assert isinstance(end, int)
            return kinds.integers(0, end)
        if values_per_element(dtype) > 1:
            return kinds.random_words
        if kinds.torch_dtype(dtype) == torch.bool:
            return kinds.random_bits
        is_real = kinds.torch_dtype(dtype).is_floating_point
        return kinds.normal() if is_real else kinds.integers(-128, 128)
